"""A trained policy, for use outside training. It needs neither Ray nor the env, and a plain MLP needs no torch."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trouper.agents import STATE
from trouper.arrays import Array, Tree
from trouper.networks.model_config import ModelConfig
from trouper.networks.policies import acting_policy
from trouper.spaces import MASK, MASK_KEY, Leaf, mask_leaf
from trouper.spec.draft import Draft
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.saved_runs import RunLike, SavedRun, head_of
from trouper.user_code import UserCode

log = logging.getLogger(__name__)


def model_config_of(saved: SavedPolicy) -> ModelConfig:
    """Describes a saved policy's model, without kernels, so that acting compiles nothing."""
    job = Draft.from_text(saved.job, "the checkpoint's job").job()
    code = UserCode([*job.module_paths, os.getcwd()])  # The run may have come from another machine.
    return ModelConfig(saved.spaces, job.network, job.normalize, head_of(saved, job), code)


class Policy:
    """Takes one raw observation at a time, as the env gives it. `load_policy` makes one.

    Only `act` moves the memory on, so ask for a step's `probabilities` and `value` before acting on it.
    """

    def __init__(self, saved: SavedPolicy, seed: int | None) -> None:
        self._spaces = saved.spaces
        self._policy = acting_policy(model_config_of(saved), saved.weights, with_values=True)
        self._head = self._policy.head()
        self._misses_mask = any(leaf.kind == "mask" for leaf in saved.spaces.leaves)
        self._mask_leaf = mask_leaf(saved.spaces.action, (MASK_KEY,), in_info=False)
        self._generator = np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        """Call at each episode's start, to clear the policy's memory. A feed-forward policy has none."""
        self._memory = self._policy.blank_memory(1)

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """An action for `env.step`: the most likely one, or else a sample.

        `mask` marks the legal actions. A mask in `obs["action_mask"]` is read without it.
        """
        head, (scores, self._memory) = self._head, self._step(obs, mask)
        chosen = head.best(scores) if deterministic else head.sample(scores, head.noise(self._generator, 1))
        return self._spaces.action.for_each_env(chosen)[0]

    def probabilities(self, obs: Any, mask: Any = None) -> Array:
        """The probability of each Discrete action, from the space's first. Several choices' lie end to end."""
        return self._head.probabilities(self._step(obs, mask)[0][0])

    def value(self, obs: Any) -> float:
        """The expected discounted return, in the env's own reward units. Only on-policy algorithms have one."""
        if any(leaf.name.startswith(STATE) for leaf in self._spaces.privileged):
            raise ValueError("this policy's critic is central, so one agent's observation has no value")
        return float(self._policy.values(self._read(obs, self._spaces.inputs), self._memory)[0])

    def _step(self, obs: Any, mask: Any) -> tuple[Array, Array]:
        return self._policy.step(self._read(obs, self._spaces.visible) | self._read_mask(obs, mask), self._memory)

    def _read(self, obs: Any, leaves: Sequence[Leaf]) -> Tree:
        observations = {leaf.name: leaf.read(obs, {})[None] for leaf in leaves}
        if fault := self._spaces.find_fault(observations):
            raise ValueError(fault[1])
        return observations

    def _read_mask(self, obs: Any, mask: Any) -> Tree:
        maskable = bool(self._spaces.action.sizes)
        if mask is None and isinstance(obs, Mapping) and maskable:
            mask = obs.get(MASK_KEY)
        if mask is None:
            if self._misses_mask:
                self._misses_mask = False
                log.warning("this policy was trained with an action mask; pass mask=, or it may act illegally")
            return {}
        if not maskable:
            raise ValueError("only Discrete actions can be masked; this policy's are Box")
        legal = self._mask_leaf.read({MASK_KEY: mask}, {})[None]
        if self._spaces.stuck(legal)[0]:
            raise ValueError("the mask allows no action")
        return {MASK: legal}


def load_policy(
    run: RunLike,
    name: str | None = None,
    checkpoint: str | int | None = None,
    *,
    seed: int | None = None,
    trust_code: bool = False,
) -> Policy:
    """Loads a run's policy.

    Args:
        run: The run folder, or hf://OWNER/NAME on the Hugging Face Hub.
        name: Picks one of several policies, by its own name or an agent's. A league gives its main player's.
        checkpoint: "best" or a step, in place of the final weights.
        seed: Seeds the actions that are sampled with `deterministic=False`.
        trust_code: Lets a run from the Hub or from someone else import the networks that it names.
    """
    return Policy(SavedRun.open(run, trust_code).policy(checkpoint).named(name), seed)
