"""An env's `compute_reward`, for a replay shard that changes the goals of stored steps."""

from typing import Any

import numpy as np

from trouper.arrays import Array
from trouper.envs import forms
from trouper.envs.calls import RemoteEnv, methods_of
from trouper.envs.faults import failing_the_run, refusing_the_job
from trouper.envs.source import EVALUATION, EnvSource
from trouper.errors import JobError
from trouper.randomness import GlobalGenerators
from trouper.spaces import ACHIEVED_GOAL, DESIRED_GOAL, Spaces

_KEY = ("replay", "hindsight")
_TRIAL_ROWS = 13  # which no goal is likely to have as its size


class EnvGoalReward:
    """It can be sent to a worker, and builds a copy of the env there when it is first called. That is never stepped."""

    def __init__(self, source: EnvSource, takes_batches: bool) -> None:
        self._source, self._takes_batches = source, takes_batches
        self._env: Any = None

    def __call__(self, achieved: Array, desired: Array) -> Array:
        with failing_the_run(self._source.settings.name, lambda: "hindsight replay", "compute_reward"):
            return self.compute(achieved, desired, self._takes_batches)

    def compute(self, achieved: Array, desired: Array, as_batch: bool) -> Array:
        source = self._source
        with source.builder.process_state.active():
            if self._env is None:
                with GlobalGenerators(0, "hindsight").active():
                    self._env = source.make(1, source.first_index(EVALUATION), 0)
            if isinstance(self._env, RemoteEnv):
                return np.asarray(self._env.run(_rewards, achieved, desired, as_batch))
            return _rewards(self._env, achieved, desired, as_batch)

    def close(self) -> None:
        if self._env is not None:
            with self._source.builder.process_state.active():
                forms.close(self._env)
            self._env = None


def takes_batches_of_goals(source: EnvSource, spaces: Spaces) -> bool:
    """Tries the env's `compute_reward`, and refuses an env that hindsight replay can't use."""
    name, leaves = source.settings.name, {leaf.name: leaf for leaf in spaces.leaves}
    achieved, desired = leaves.get(ACHIEVED_GOAL), leaves.get(DESIRED_GOAL)
    if not (achieved and desired) or achieved.shape != desired.shape:
        raise JobError(
            "replay.hindsight needs a Dict observation whose achieved_goal and desired_goal are arrays of one shape, "
            f"and {name} has: {', '.join(leaf.label for leaf in spaces.leaves)}",
            _KEY,
        )
    if source.tensors or source.own_process:
        raise JobError(f"replay.hindsight needs a Gymnasium env that it can build again, and {name} is none", _KEY)
    goals = np.random.default_rng(0).integers(2, size=(2, _TRIAL_ROWS, *desired.shape))
    goals[1, ::3] = goals[0, ::3]
    pair = goals[0].astype(achieved.numpy_dtype), goals[1].astype(desired.numpy_dtype)
    reward = EnvGoalReward(source, takes_batches=False)
    try:
        with refusing_the_job(name, "give compute_reward(achieved_goal, desired_goal, {}) before a reset", _KEY):
            one_by_one = reward.compute(*pair, as_batch=False)
        try:
            return bool(np.allclose(reward.compute(*pair, as_batch=True), one_by_one, rtol=1e-5))
        except Exception:  # It is written for one goal at a time.
            return False
    finally:
        reward.close()


def _rewards(env: Any, achieved: Array, desired: Array, as_batch: bool) -> Array:
    """The replay keeps no `info`, so each step's is empty."""
    method = methods_of(env, "compute_reward")[0]
    if as_batch:
        rewards = method(achieved.copy(), desired.copy(), np.full(len(achieved), {}))
    else:
        rewards = [method(one, other, {}) for one, other in zip(achieved.copy(), desired.copy(), strict=True)]
    return np.asarray(rewards, np.float32).reshape(len(achieved))
