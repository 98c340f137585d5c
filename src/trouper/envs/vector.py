"""Gymnasium vector envs, under each of the three auto-reset modes."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any
from zlib import crc32

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from trouper.arrays import Array, State, Tree, as_array
from trouper.envs.action_log import ActionLog
from trouper.envs.batch import Outcome, Rebuild, ShardBatch, unpack_reset, unpack_step
from trouper.envs.calls import EnvCall, PastCall, PastCalls
from trouper.envs.forms import mask_method
from trouper.envs.info_meter import InfoMeter
from trouper.envs.quirks import GIVES_MASKS, LATE_MASK
from trouper.envs.replaying import DIFFERENT, describe_exception
from trouper.envs.state.keeper import StateKeeper, describe_loss
from trouper.spaces import MASK_KEY, Leaf, Mismatch, Spaces

AnyVectorEnv = VectorEnv[Any, Any, Any]

_HOW_TO_DECLARE = "set metadata['autoreset_mode'] to gymnasium.vector.AutoresetMode.NEXT_STEP, SAME_STEP or DISABLED"


class VectorBatch(ShardBatch):
    """A vector env can't reseed one of its envs, so it is rebuilt from its first seed and every action.

    Once those are too many, it is rebuilt from the last state that the `keeper` saved, and the actions since.
    """

    def __init__(
        self,
        env: AnyVectorEnv,
        spaces: Spaces,
        seeds: np.random.Generator,
        meter: InfoMeter | None,
        keeper: StateKeeper | None = None,
    ) -> None:
        super().__init__(env.num_envs, spaces, seeds, meter)
        self._env, self._keeper, self.copies = env, keeper, [env]
        self._mask_method = mask_method(env) if spaces.has_mask_in_info else None
        self._mode = _declared_mode(env)  # If there is none, the first ending settles it.
        self._guessed = self._mode is None
        self._log = ActionLog()
        self._seed = self._age = self._checksum = 0
        self._saved: State | None = None

    def reset(self) -> None:
        self._begin(self._new_seed())

    def step(self, actions: Array) -> Outcome:
        if self._keeper and (self._keeper.is_due(0) or self._steps_since_saving() > self._log.limit // 2):
            self._save(self._keeper)
        self._log.append(actions, needed=self._steps_to_replay())
        return self._count(self._advance(actions, self._meter))

    def call(self, call: EnvCall) -> None:
        super().call(call)
        if self._keeper and self._saved and not self._steps_since_saving():
            self._save(self._keeper)  # A rebuild takes a state to hold the calls of its own step.

    def snapshot(self) -> State:
        return {
            "seeds": dict(self._seeds.bit_generator.state),
            "seed": self._seed,
            "age": self._age,
            "checksum": self._checksum,
            "saved": self._saved,
            "actions": self._log.latest(self._steps_to_replay()),
        }

    def why_inexact(self) -> str:
        is_exact = self._age <= self._log.limit or (self._keeper and not self._keeper.unsaved)
        return "" if is_exact else "the vector env has taken too many steps to replay, and its state can't be saved"

    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        self._seeds.bit_generator.state = snapshot["seeds"]
        self._begin(snapshot["seed"])
        self._log, self._saved, raised = ActionLog(snapshot["actions"]), deepcopy(snapshot["saved"]), False
        past = PastCalls(self._env, calls)
        try:
            problem = self._replay(snapshot, past)
        except Exception as error:
            problem, raised = describe_exception(error), True
        loss = describe_loss(self._keeper.savers[0].lost()) if self._keeper else ""
        if problem:
            self._start_afresh(snapshot["age"], past)
        return Rebuild(np.full(self.size, bool(problem)), "; ".join(filter(None, (problem, loss))), raised)

    def close(self) -> None:
        self._env.close()

    def render(self) -> tuple[Any, dict[str, Any]]:
        frames = self._env.render()
        return None if frames is None else frames[0], self._env.metadata

    def _steps_since_saving(self) -> int:
        return self._age - (self._saved["age"] if self._saved else 0)

    def _steps_to_replay(self) -> int:
        return next((steps for steps in (self._age, self._steps_since_saving()) if steps <= self._log.limit), 0)

    def _save(self, keeper: StateKeeper) -> None:
        self._saved = {
            "state": keeper.save(0),
            "age": self._age,
            "checksum": self._checksum,
            "observations": deepcopy(self.observations),
            "live": self.live.copy(),
            "mode": self._mode and self._mode.name,
        }

    def _replay(self, snapshot: State, calls: PastCalls) -> str:
        """Gives the reason why it failed, if it did."""
        actions, saved = snapshot["actions"], self._saved
        if snapshot["age"] > len(actions):
            too_many = f"the vector env had taken {snapshot['age']:,} steps, which is too many to replay"
            if not (saved and self._keeper):
                return too_many
            if outside := self._keeper.load(0, saved["state"], calls, snapshot["age"] - saved["age"]):
                return f"{too_many}, and the state behind {outside[0]} can't be saved"
            self._age, self._checksum, self.live = saved["age"], saved["checksum"], saved["live"].copy()
            self._mode = autoreset_mode(saved["mode"])
            for name, values in saved["observations"].items():
                self.observations[name][...] = values
        for row in actions[len(actions) - (snapshot["age"] - self._age) :]:
            calls.make(snapshot["age"] - self._age)
            self._count(self._advance(row, None))
        calls.make()
        return "" if self._checksum == snapshot["checksum"] else DIFFERENT

    def _start_afresh(self, age: int, calls: PastCalls) -> None:
        """Every env begins a new episode, and keeps what was saved of its state."""
        self._log = ActionLog()
        if self._keeper and self._saved:
            calls.make(age - self._saved["age"])
            self._keeper.savers[0].load(self._saved["state"])
        calls.make()
        if not self._keeper:
            self.reset()
            return
        self._age, self.live = age, np.ones(self.size, bool)
        self._observe(*unpack_reset(self._env.reset(seed=self._new_seed())))
        self._save(self._keeper)

    def _begin(self, seed: int) -> None:
        self._seed, self._age, self._checksum = seed, 0, 0
        self.live = np.ones(self.size, bool)
        self._observe(*unpack_reset(self._env.reset(seed=seed)))
        self._add_to_checksum()
        if self._keeper:
            self._keeper.mark(0)

    def _count(self, outcome: Outcome) -> Outcome:
        self._age += 1
        self._add_to_checksum(outcome.rewards, outcome.terminated, outcome.truncated)
        return outcome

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
            meter.add_batch(infos, self.counted & (~ended if same_step else live), ended)
            if same_step and isinstance(infos.get("final_info"), dict):
                meter.add_batch(infos["final_info"], self.counted & ended, ended)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.live = ~ended
        self._observe(observations, infos)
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
            self.observations[leaf.name][ended] = self._read(leaf, observations, infos)[ended]

    def _observe(self, observations: Any, infos: dict[str, Any]) -> None:
        if MASK_KEY in infos and self.spaces.action.sizes:
            self.quirks[GIVES_MASKS] = LATE_MASK
        for leaf in self.spaces.leaves:
            self.observations[leaf.name][...] = self._read(leaf, observations, infos)

    def _read(self, leaf: Leaf, observations: Any, infos: dict[str, Any]) -> Array:
        """Where an env gives no mask, every action is legal."""
        if not leaf.in_info:
            return leaf.read(observations, infos, (self.size,))
        if MASK_KEY not in infos and self._mask_method:
            infos, self.quirks[GIVES_MASKS] = {MASK_KEY: self._mask_method()}, LATE_MASK
        if MASK_KEY not in infos:
            return np.ones((self.size, *leaf.shape), bool)
        given = np.reshape(infos.get(f"_{MASK_KEY}", True), (-1, 1))
        return np.where(given, leaf.read(observations, infos, (self.size,)), True)

    def _per_env(self, name: str, values: Any, dtype: type) -> Array:
        array: Array = as_array(values).astype(dtype, copy=False)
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


def keep_endings(env: AnyVectorEnv) -> None:
    """Same-step mode resets before it copies, which loses the ending of an env that reuses its arrays."""
    if isinstance(inner := env.unwrapped, SyncVectorEnv) and _declared_mode(env) is AutoresetMode.SAME_STEP:
        inner.envs = [_KeepEndings(part) for part in inner.envs]


class _KeepEndings(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        return deepcopy(result) if result[2] or result[3] else result
