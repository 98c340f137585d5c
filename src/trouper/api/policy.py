"""A trained policy, for use outside training. It needs neither Ray, nor torch, nor the env."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trouper.arrays import Array, Tree
from trouper.errors import JobError
from trouper.networks.array_policy import ArrayPolicy
from trouper.spaces import MASK, Choices
from trouper.spec.draft import Draft
from trouper.storage.checkpoints import SavedPolicy
from trouper.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


class Policy:
    """Takes one raw observation at a time, as the env gives it. `load_policy` makes one."""

    def __init__(self, saved: SavedPolicy, seed: int | None) -> None:
        job = Draft.from_text(saved.job, "the checkpoint's job").job()
        self._spaces = saved.spaces
        self._policy = ArrayPolicy(saved.spaces, job.network, job.algorithm.head(saved.spaces.action), saved.weights)
        self._head = self._policy.head()
        self._misses_mask = any(leaf.kind == "mask" for leaf in saved.spaces.leaves)
        self._generator = np.random.default_rng(seed)

    def reset(self) -> None:
        """Call at each episode's start, to clear the policy's memory. A feed-forward policy has none."""

    def act(self, obs: Any, mask: ArrayLike | None = None, deterministic: bool = True) -> Any:
        """An action for `env.step`: the most likely one, or else a sample.

        `mask` marks the legal actions. A mask in `obs["action_mask"]` is read without it.
        """
        head, scores = self._head, self._policy.scores(self._read(obs) | self._read_mask(obs, mask))
        chosen = head.best(scores) if deterministic else head.sample(scores, head.noise(self._generator, 1))
        actions = self._spaces.action.to_env(chosen)
        return int(actions[0]) if isinstance(self._spaces.action, Choices) else actions[0, ...]

    def probabilities(self, obs: Any, mask: ArrayLike | None = None) -> Array:
        """The probability of each Discrete action, from the space's first."""
        return self._head.probabilities(self._policy.scores(self._read(obs) | self._read_mask(obs, mask))[0])

    def value(self, obs: Any) -> float:
        """The expected discounted return, in the env's own reward units. Only PPO and IMPALA have one."""
        return float(self._policy.values(self._read(obs))[0])

    def _read(self, obs: Any) -> Tree:
        observations = {leaf.name: leaf.read(obs, {})[None] for leaf in self._spaces.inputs}
        if fault := self._spaces.find_fault(observations):
            raise ValueError(fault[1])
        return observations

    def _read_mask(self, obs: Any, mask: ArrayLike | None) -> Tree:
        action = self._spaces.action
        if mask is None and isinstance(obs, Mapping) and isinstance(action, Choices):
            mask = obs.get("action_mask")
        if mask is None:
            if self._misses_mask:
                self._misses_mask = False
                log.warning("this policy was trained with an action mask; pass mask=, or it may act illegally")
            return {}
        if not isinstance(action, Choices):
            raise ValueError("only Discrete actions can be masked; this policy's are Box")
        legal = np.asarray(mask).astype(bool)
        if legal.shape != (action.size,):
            raise ValueError(f"the mask has shape {legal.shape}, but there are {action.size} actions")
        if not legal.any():
            raise ValueError("the mask allows no action")
        return {MASK: legal[None]}


def load_policy(
    run: str | os.PathLike[str],
    name: str | None = None,
    checkpoint: str | int | None = None,
    *,
    seed: int | None = None,
) -> Policy:
    """Loads a run's policy.

    Args:
        run: The run folder.
        name: Picks one of several policies. A single-agent run has one, which has no name.
        checkpoint: "best" or a step, in place of the final weights.
        seed: Seeds the actions that are sampled with `deterministic=False`.
    """
    if name is not None:
        raise JobError(f"{run} has one policy, not one named {name!r}; leave out the name")
    return Policy(RunFolder.existing(run).checkpoints.policy(checkpoint), seed)
