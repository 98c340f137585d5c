"""What actors, evaluation and `load_policy` ask of a policy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from trouper.arrays import Array, Tree
from trouper.errors import RunError
from trouper.logits import ILLEGAL_LOGIT
from trouper.networks.heads import Head, make_head
from trouper.networks.model_config import ModelConfig
from trouper.networks.noisy import noisy_arrays
from trouper.networks.settings import LARGEST_REWARD_SIZE, LEAST_REWARD_PEAK, VARIANCE_FLOOR
from trouper.spaces import MASK
from trouper.weights import Probe, Weights

# Of the size of a policy's outputs. A GPU may multiply in TF32, which keeps three digits, and bfloat16 keeps two.
_TOLERANCE, _TOLERANCE_IN_BF16 = 5e-3, 5e-2


class ActingPolicy(ABC):
    """Methods take raw observations [N, ...], and a hidden state [N, width] that is zero at an episode's start."""

    def __init__(self, config: ModelConfig, weights: Weights, memory_width: int = 0) -> None:
        self._config, self._memory_width = config, memory_width
        self.load(weights)

    def load(self, weights: Weights) -> None:
        self.version = weights.version
        self._arrays = self._mean_arrays = weights.unpack()
        self._take_arrays()
        self._head = self.head()
        if probe := weights.probes.get(""):
            self._require_agreement(probe)

    def load_from_device(self, weights: Weights, tensors: Mapping[str, Any]) -> None:
        """Does what `load` does. A policy on a GPU copies these tensors, which hold those same weights there."""
        self.load(weights)

    def use_graphs(self) -> None:  # noqa: B027 (Only a policy on a GPU has any.)
        """Makes `step` a CUDA graph, for a caller whose batches have only a few sizes."""

    def perturb(self, generator: np.random.Generator) -> None:
        """Draws new weights for its noisy layers. Until then it has their means, as evaluation needs."""
        self._arrays = self._mean_arrays | noisy_arrays(self._mean_arrays, generator)
        self._take_arrays()

    def head(self, epsilon_power: float = 1.0) -> Head:
        """Gives what turns `scores` into actions."""
        return make_head(self._config.head, self._arrays, epsilon_power)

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
        if not self._config.head.has_critic:
            raise ValueError("only the policy of an on-policy actor-critic has a value; use q_values")
        predictions = self._predictions(observations, memory)
        values: Array = predictions * self._deviation("value_moments") + self._arrays["value_moments.mean"]
        values *= self.reward_divisor
        return values

    @property
    def reward_divisor(self) -> float:
        """What rewards were divided by before they were learned from."""
        divisor = float(self._deviation("return_moments"))
        if "return_bound.divisor" in self._arrays:
            divisor = float(self._arrays["return_bound.divisor"])
        if "reward_size.totals" in self._arrays:  # as `RewardSize.divisor` is
            (squares, count), peak = self._arrays["reward_size.totals"], float(self._arrays["reward_size.peak"])
            if_large = max(1, np.sqrt(squares / max(1, count)) / LARGEST_REWARD_SIZE)
            divisor = min(1, peak / LEAST_REWARD_PEAK or 1) * if_large
        return float(divisor) / self._config.normalize.reward_scale

    @abstractmethod
    def _take_arrays(self) -> None: ...

    def _probe_outputs(self, probe: Probe) -> Array:
        return self._outputs(probe.observations, probe.memory)[0]

    def _require_agreement(self, probe: Probe) -> None:
        found, wanted = self._probe_outputs(probe), probe.outputs
        gap = np.abs(found - wanted).max() if found.shape == wanted.shape else np.inf
        if gap > (_TOLERANCE_IN_BF16 if self._config.bf16 else _TOLERANCE) * max(1, np.abs(wanted).max()):
            raise RunError(
                f"the actors and the learner compute different policies from the same weights: outputs differ by "
                f"{gap:.3g}. Actors build the networks from the job and receive only their state_dict. So name any "
                "layer of yours under `network`, and keep what changes during training in a parameter or a buffer"
            )

    @abstractmethod
    def _outputs(self, observations: Tree, memory: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def _predictions(self, observations: Tree, memory: Array) -> Array: ...

    def _deviation(self, moments: str) -> Array:
        deviation: Array = np.sqrt(self._arrays[f"{moments}.variance"] + VARIANCE_FLOOR)
        return deviation
