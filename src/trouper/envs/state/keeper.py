"""Deciding when a shard saves the state of its envs."""

import math
import time
from collections.abc import Sequence

from trouper.arrays import Array
from trouper.envs.calls import PastCalls
from trouper.envs.state.saver import StateSaver

PAUSE_FACTOR = 200  # So saving takes at most 0.5% of the time of a process that steps all of a job's envs.
REPLAY_SECONDS = 60.0  # for which an env with unreadable state is replayed from its first step instead
_MOST_COPIES = 256  # that are taken to share a process
_MOST_NAMED = 5


class StateKeeper:
    """A rebuild loads the last state that was saved, and replays the steps since.

    It ends in the same place whenever that state was saved, so the clock may decide without affecting the result.
    """

    def __init__(self, savers: Sequence[StateSaver], copies: int) -> None:
        self.savers, self._factor = savers, PAUSE_FACTOR * min(copies, _MOST_COPIES)
        self._digests: dict[int, int | None] = {}
        self._due = [math.inf] * len(savers)
        self._started = time.perf_counter()
        self.unsaved: set[tuple[str, int]] = set()  # what the last state that it saved left out
        self.lasting: list[str] = []  # the names of such objects, if an env has kept any through a reset

    def mark(self, env: int) -> None:
        """Call it after an env's first reset."""
        started = time.perf_counter()
        if self.savers[env].mark(self._digests):
            self._due[env] = 0  # Its `state_dict` may stand for something outside it, which a replay can't undo.
        else:
            self._pause(env, started)

    def is_due(self, env: int) -> bool:
        return time.perf_counter() >= self._due[env]

    def save(self, env: int, needs_all: bool = False) -> Array | None:
        """None if it `needs_all` of the state, and some can't be read."""
        started = time.perf_counter()
        saved = self.savers[env].save()
        self.unsaved = saved.unsaved
        self._pause(env, started)
        return None if needs_all and saved.unsaved and started < self._started + REPLAY_SECONDS else saved.data

    def check_after_reset(self, env: int) -> None:
        """Call it if the env was saved just before. What a reset replaces was only part of an episode."""
        if self.unsaved and not self.lasting:
            self.lasting = sorted(name for name, _ in self.unsaved & self.savers[env].save().unsaved)

    def load(self, env: int, state: Array, calls: PastCalls, steps_ago: int) -> list[str]:
        """Does what `StateSaver.load` does, after making the calls from before the state was saved.

        Those may have changed what no saved state holds, such as a physics engine's model.
        """
        if calls.has_any(steps_ago):
            self.savers[env].expect_changes()
            calls.make(steps_ago)
        return self.savers[env].load(state)

    def _pause(self, env: int, started: float) -> None:
        now = time.perf_counter()
        self._due[env] = now + (now - started) * self._factor


def describe_unsaved(names: Sequence[str]) -> str:
    """The reason why a rebuild would be inexact, or "" if there are no names."""
    return f"the state of {_listed(names)} can't be saved, and no state_dict covers it" if names else ""


def describe_loss(lost: Sequence[str]) -> str:
    """The reason why a rebuild is inexact, or "" if nothing was lost."""
    if not lost:
        return ""
    names = _listed(lost)
    return f"the state of {names} could not be restored; cover it with the env's own state_dict and load_state_dict"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
