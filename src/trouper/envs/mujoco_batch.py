"""Stepping copies of one of Gymnasium's MuJoCo envs together, without the Python of each one's `step`."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any
from zlib import crc32

import gymnasium
import numpy as np

from trouper.arrays import Array, State
from trouper.envs.batch import Outcome, Rebuild
from trouper.envs.calls import EnvCall, PastCall
from trouper.envs.info_meter import InfoMeter
from trouper.envs.locomotion import TASKS
from trouper.envs.serial import SerialBatch
from trouper.spaces import Spaces

_TESTED_VERSIONS = ("1.2.", "1.3.", "1.4.")  # of Gymnasium, since another might change a formula


def is_locomotion(env: Any) -> bool:
    """Whether a `MujocoBatch` gives the same as this env, which must be Gymnasium's own, without further wrappers."""
    is_known = type(env.unwrapped).__module__ in TASKS and gymnasium.__version__.startswith(_TESTED_VERSIONS)
    return is_known and env.render_mode != "human"


class MujocoBatch(SerialBatch):
    """It gives Gymnasium's results to the bit, but no `info`. Resets and rebuilds go through Gymnasium's own code."""

    def __init__(self, envs: Sequence[Any], spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter) -> None:
        import mujoco

        super().__init__(envs, spaces, seeds, meter, None)
        self._mujoco, self._first = mujoco, envs[0].unwrapped
        self._task, self._limit = TASKS[type(self._first).__module__], envs[0].spec.max_episode_steps or math.inf
        self._data = [env.unwrapped.data for env in envs]
        self._views = cache(lambda name: [getattr(data, name) for data in self._data])
        self._fields: dict[str, Array] = {}  # those that have been read since the simulations last changed
        (self._seen,) = self.observations.values()
        self._is_as_built = True

    def call(self, call: EnvCall) -> None:
        """A call may change anything of an env or its wrappers, so from then on they take their own steps."""
        for env, steps in zip(self.copies, self._histories.steps, strict=True):
            env.set_wrapper_attr("_elapsed_steps", steps)
        self._is_as_built = False
        super().call(call)

    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        self._is_as_built = not calls
        return super().restore(snapshot, calls)

    def step(self, actions: Array) -> Outcome:
        if not self._is_as_built:
            return super().step(actions)
        env, task, histories, model = self._first, self._task, self._histories, self._first.model
        self._log.append(actions, needed=max(histories.ages))
        before, controls = task.position(env, self._field), self.spaces.action.to_env(actions)
        for data, own, control in zip(self._data, self._views("ctrl"), controls, strict=True):
            own[:] = control
            self._mujoco.mj_step(model, data, env.frame_skip)
            if task.reads_contacts:
                self._mujoco.mj_rnePostConstraint(model, data)
        self._fields.clear()
        forward = env._forward_reward_weight * ((task.position(env, self._field) - before) / env.dt)
        self._seen[...], self._rewards[...], is_healthy = task.outcome(env, self._field, forward, controls)
        for i, (reward, ((_, seen),)) in enumerate(zip(self._reward_slots, self._slots, strict=True)):
            histories.ages[i] += 1
            histories.steps[i] += 1
            histories.checksums[i] = crc32(seen.data, crc32(reward.data, histories.checksums[i]))
        truncated = np.array([steps >= self._limit for steps in histories.steps])
        can_fall = is_healthy is not None and env._terminate_when_unhealthy
        terminated = np.logical_not(is_healthy) if can_fall else np.zeros(self.size, bool)  # type: ignore[arg-type]
        ended = (terminated | truncated).nonzero()[0].tolist()
        finals = dict.fromkeys(self.observations, self._seen[ended]) if ended else None
        for i in ended:
            if self._meter:
                self._meter.add({}, ended=True)
            self._after_ending(i)
            self._fields.clear()
        return Outcome(self._rewards, terminated, truncated, finals)

    def _field(self, name: str) -> Array:
        if name not in self._fields:
            self._fields[name] = np.array(self._views(name))
        return self._fields[name]
