"""The NumPy interface that shards and evaluation step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trouper.arrays import Array, State, Tree
from trouper.envs.calls import EnvCall, PastCall, make_call
from trouper.envs.info_meter import InfoMeter
from trouper.spaces import MASK, Mismatch, Spaces

SEED_LIMIT = 2**31 - 2**20  # with room for a vector env to add its indices
_LARGEST_REWARD = np.float64(np.finfo(np.float32).max)


class Outcome(NamedTuple):
    """One step of every env. The arrays may be reused by the next step."""

    rewards: Array
    terminated: Array
    truncated: Array
    final_observations: Tree | None  # a row for each env that ended, if any did
    continues: Array | bool = False  # where an ending is only for learning, as a lost life is, and the game goes on


class Rebuild(NamedTuple):
    """How a restore went."""

    restarted: Array  # the envs that had to begin a new episode
    reason: str = ""
    raised: bool = False  # whether an env raised an exception, so that new envs might do better


class BadValue(Exception):
    """An env returned something that must not be learned from."""

    def __init__(self, env: int, problem: str) -> None:
        super().__init__(f"env {env}: {problem}")


class EnvBatch(ABC):
    """Envs that step together and reset themselves."""

    def __init__(self, size: int, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter | None) -> None:
        self.size = size
        self.spaces = spaces
        self.observations = spaces.allocate(size)  # what the next actions answer; updated in place
        self.live = np.ones(size, bool)  # false where the next step only resets the env
        self.counted = np.ones(size, bool)  # false where evaluation has no use for an env's steps
        self.quirks: dict[str, str] = {}  # those that it has met, each with a message
        self._seeds = seeds
        self._meter = meter

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def step(self, actions: Array) -> Outcome:
        """Takes the policy's actions, which it maps to the env's."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def render(self) -> tuple[Any, dict[str, Any]]:
        """What the first env's `render` gives, and its metadata."""

    def check(self, outcome: Outcome | None = None) -> None:
        check_step(self.spaces, self.observations, self.live, outcome)

    def _new_seed(self) -> int:
        return int(self._seeds.integers(SEED_LIMIT))


class ShardBatch(EnvBatch):
    """One that a shard can save. Call `reset` or `restore` first."""

    copies: Sequence[Any]  # the envs as they were built. A vector env is one.

    def call(self, call: EnvCall) -> None:
        """Makes a callback's call on each env, between two steps."""
        for env in self.copies:
            make_call(env, call)

    @abstractmethod
    def snapshot(self) -> State:
        """Enough to rebuild these envs in another process. Later steps don't change it."""

    @abstractmethod
    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        """The `calls` are all that the envs had been given by then."""

    def why_inexact(self) -> str:
        """Gives the reason why a rebuild from a snapshot would be inexact, if that is known without trying one."""
        return ""


def check_step(spaces: Spaces, observations: Tree, live: Array, outcome: Outcome | None) -> None:
    """Raises `BadValue` unless the last outcome can be learned from and the next step can be taken."""
    if outcome is not None:
        finite = np.abs(outcome.rewards) <= _LARGEST_REWARD
        if np.count_nonzero(finite) < len(live):
            env = int(finite.argmin())
            raise BadValue(env, f"reward is non-finite ({outcome.rewards[env]})")
        if outcome.final_observations and (fault := spaces.find_fault(outcome.final_observations)):
            env = np.flatnonzero(outcome.terminated | outcome.truncated)[fault[0]]
            raise BadValue(env, f"final {fault[1]}")
    if fault := spaces.find_fault(observations):
        raise BadValue(*fault)
    if MASK in observations and (stuck := live & spaces.stuck(observations[MASK])).any():
        raise BadValue(int(stuck.argmax()), "action_mask allows no action, but the episode goes on")


def unpack_reset(result: Any) -> tuple[Any, dict[str, Any]]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise Mismatch(f"reset() must return (observation, info) with a dict for info, not {result!r:.80}")
    return result[0], result[1]


def unpack_step(result: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    try:
        observation, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        raise Mismatch(
            "step() must return (observation, reward, terminated, truncated, info); "
            "an env written for the old Gym needs its `done` split in two"
        ) from None
    return observation, reward, terminated, truncated, info or {}
