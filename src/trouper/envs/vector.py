"""Gymnasium vector envs, under each of the three auto-reset modes."""

from copy import deepcopy
from typing import Any
from zlib import crc32

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from trouper.arrays import Array, State, Tree
from trouper.envs.action_log import ActionLog
from trouper.envs.batch import Outcome, Rebuild, ShardBatch, unpack_reset, unpack_step
from trouper.envs.info_meter import InfoMeter
from trouper.envs.replaying import replayed
from trouper.spaces import Mismatch, Spaces

AnyVectorEnv = VectorEnv[Any, Any, Any]

_HOW_TO_DECLARE = "set metadata['autoreset_mode'] to gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED"


class VectorBatch(ShardBatch):
    """A vector env can't reseed one of its envs, so it is rebuilt from its first seed and every action."""

    def __init__(self, env: AnyVectorEnv, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter | None) -> None:
        super().__init__(env.num_envs, spaces, seeds, meter)
        self._env = env
        inner = env.unwrapped
        self._mode = _declared_mode(env)  # If there is none, the first ending settles it.
        self._guessed = self._mode is None
        if isinstance(inner, SyncVectorEnv) and self._mode is AutoresetMode.SAME_STEP:
            inner.envs = [_KeepEndings(part) for part in inner.envs]
        self._log = ActionLog()
        self._seed = self._age = self._checksum = 0

    def reset(self) -> None:
        self._begin(self._new_seed())

    def step(self, actions: Array) -> Outcome:
        self._log.append(actions, needed=self._age if self._age <= self._log.limit else 0)
        outcome = self._advance(actions, self._meter)
        self._age += 1
        self._add_to_checksum(outcome.rewards, outcome.terminated, outcome.truncated)
        return outcome

    def snapshot(self) -> State:
        return {
            "seeds": dict(self._seeds.bit_generator.state),
            "seed": self._seed,
            "age": self._age,
            "checksum": self._checksum,
            "actions": self._log.latest(self._age if self._age <= self._log.limit else 0),
        }

    def restore(self, snapshot: State) -> Rebuild:
        self._seeds.bit_generator.state = snapshot["seeds"]
        if problem := self._replay(snapshot):
            self.reset()
        return Rebuild(np.full(self.size, bool(problem)), problem)

    def close(self) -> None:
        self._env.close()

    def render(self) -> tuple[Any, dict[str, Any]]:
        frames = self._env.render()
        return None if frames is None else frames[0], self._env.metadata

    def _replay(self, snapshot: State) -> str:
        if snapshot["age"] > len(snapshot["actions"]):
            return f"the vector env had taken {snapshot['age']:,} steps, which is too many to replay"

        def arrives() -> bool:
            for actions in snapshot["actions"]:
                self.step(actions)
            return bool(self._checksum == snapshot["checksum"])

        meter, self._meter = self._meter, None
        problem, self._meter = replayed(lambda: self._begin(snapshot["seed"]), arrives), meter
        return problem

    def _begin(self, seed: int) -> None:
        self._seed, self._age, self._checksum = seed, 0, 0
        self.live = np.ones(self.size, bool)
        self._observe(*unpack_reset(self._env.reset(seed=seed)))
        self._add_to_checksum()

    def _advance(self, actions: Array, meter: InfoMeter | None) -> Outcome:
        observations, rewards, terminated, truncated, infos = unpack_step(
            self._env.step(self.spaces.action.to_env(actions))
        )
        live = self.live
        rewards = self._per_env("rewards", rewards, np.float64)
        terminated = self._per_env("terminated", terminated, np.bool_)
        truncated = self._per_env("truncated", truncated, np.bool_)
        if self._guessed:
            self._guess_mode(rewards, terminated | truncated, infos)
        rewards, terminated, truncated = np.where(live, rewards, 0.0), terminated & live, truncated & live
        ended = terminated | truncated
        same_step = self._mode is AutoresetMode.SAME_STEP
        if meter:
            meter.add_batch(infos, ~ended if same_step else live, ended)
            if same_step and isinstance(infos.get("final_info"), dict):
                meter.add_batch(infos["final_info"], ended, ended)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.live = ~ended
        self._observe(observations, infos, may_lack_mask=False if same_step else ended)
        finals = None
        if np.count_nonzero(ended):
            finals = {name: values[ended] for name, values in self.observations.items()}
            if same_step:
                self._read_finals(finals, infos, ended, truncated)
            elif self._mode is AutoresetMode.DISABLED:
                self._reset_some(ended)
        return Outcome(rewards, terminated, truncated, finals)

    def _guess_mode(self, rewards: Array, ended: Array, infos: dict[str, Any]) -> None:
        if self._mode is None and ended.any():
            self._mode = AutoresetMode.SAME_STEP if "final_obs" in infos else AutoresetMode.NEXT_STEP
        if (ended | (rewards != 0))[~self.live].any():
            raise Mismatch(f"the step after an ending was not a reset, so say how it resets: {_HOW_TO_DECLARE}")

    def _read_finals(self, finals: Tree, infos: dict[str, Any], ended: Array, truncated: Array) -> None:
        if "final_obs" not in infos:
            if truncated.any():
                raise Mismatch("it resets in the same step, so a truncation needs info['final_obs']")
            return
        for leaf in self.spaces.leaves:
            for row, env in enumerate(np.flatnonzero(ended)):
                finals[leaf.name][row] = True if leaf.in_info else leaf.read(infos["final_obs"][env], {})

    def _reset_some(self, ended: Array) -> None:
        observations, infos = unpack_reset(self._env.reset(options={"reset_mask": ended.copy()}))
        for leaf in self.spaces.leaves:
            self.observations[leaf.name][ended] = leaf.read(observations, infos, (self.size,))[ended]

    def _observe(self, observations: Any, infos: dict[str, Any], may_lack_mask: Array | bool = False) -> None:
        for leaf in self.spaces.leaves:
            absent = leaf.in_info and leaf.path[0] not in infos and np.all(may_lack_mask)
            self.observations[leaf.name][...] = True if absent else leaf.read(observations, infos, (self.size,))

    def _per_env(self, name: str, values: Any, dtype: type) -> Array:
        array: Array = np.asarray(values, dtype)
        if array.size != self.size:
            raise Mismatch(f"step() gave {name} of shape {array.shape} for {self.size} envs")
        return array.ravel()

    def _add_to_checksum(self, *arrays: Array) -> None:
        for array in (*self.observations.values(), *arrays):
            self._checksum = crc32(array.data, self._checksum)


def _declared_mode(env: AnyVectorEnv) -> AutoresetMode | None:
    # The attribute comes first: vector envs of one class share a metadata dict, and overwrite it.
    return autoreset_mode(getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode"))


def autoreset_mode(mode: Any) -> AutoresetMode | None:
    try:
        return None if mode is None else AutoresetMode.__members__.get(str(mode).upper()) or AutoresetMode(mode)
    except ValueError:
        raise Mismatch(f"{mode!r} is no auto-reset mode; {_HOW_TO_DECLARE}") from None


class _KeepEndings(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Same-step mode resets before it copies, which loses the ending of an env that reuses its arrays."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        return deepcopy(result) if result[2] or result[3] else result
