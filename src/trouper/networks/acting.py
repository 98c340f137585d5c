"""What actors, evaluation and `load_policy` ask of a policy."""

from abc import ABC, abstractmethod

import numpy as np

from trouper.arrays import Array, Tree
from trouper.networks.heads import Head, make_head
from trouper.networks.settings import ILLEGAL_LOGIT, VARIANCE_FLOOR, HeadSettings, NormalizeSettings
from trouper.spaces import MASK
from trouper.weights import Weights


class ActingPolicy(ABC):
    """Methods take raw observations [N, ...], and a memory [N, width] that is zero at an episode's start."""

    def __init__(
        self, head: HeadSettings, normalize: NormalizeSettings, weights: Weights, memory_width: int = 0
    ) -> None:
        self._head_settings, self._normalize, self._memory_width = head, normalize, memory_width
        self.load(weights)

    def load(self, weights: Weights) -> None:
        self.version = weights.version
        self._arrays = weights.unpack()
        self._head = self.head()

    def head(self, epsilon_power: float = 1.0) -> Head:
        """What turns `scores` into actions."""
        return make_head(self._head_settings, self._arrays, epsilon_power)

    def blank_memory(self, envs: int) -> Array:
        return np.zeros((envs, self._memory_width), np.float32)

    def step(self, observations: Tree, memory: Array) -> tuple[Array, Array]:
        """The policy's scores [N, ...] with the mask applied, and its next memory."""
        outputs, memory = self._outputs(observations, memory)
        scores = self._head.scores(outputs)
        if (mask := observations.get(MASK)) is not None:
            scores[:, : mask.shape[1]][~mask] = ILLEGAL_LOGIT
        return scores, memory

    def values(self, observations: Tree, memory: Array) -> Array:
        """The critic's estimates, in the env's own reward units."""
        if self._head_settings.from_replay:
            raise ValueError("only the policies of ppo and impala have a value; this one learned from replay")
        predictions = self._predictions(observations, memory)
        values: Array = predictions * self._deviation("value_moments") + self._arrays["value_moments.mean"]
        values *= self._deviation("return_moments") / self._normalize.reward_scale
        return values

    @abstractmethod
    def _outputs(self, observations: Tree, memory: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def _predictions(self, observations: Tree, memory: Array) -> Array: ...

    def _deviation(self, moments: str) -> Array:
        deviation: Array = np.sqrt(self._arrays[f"{moments}.variance"] + VARIANCE_FLOOR)
        return deviation
