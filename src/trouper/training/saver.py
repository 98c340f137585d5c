"""Taking a run's checkpoints. Between those on the disk, a recent one is kept in memory.

The workers' state can be read only between rounds. The one in memory is what a stop saves in the middle of a round.
"""

import copy
import time

from trouper.arrays import State
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.training.callback_runner import CallbackRunner
from trouper.training.counters import Counters
from trouper.training.plan import Plan
from trouper.training.worker_group import WorkerGroup

_SLOW_SECONDS = 1.0
# Reading the state may cost up to 5% of a slow round, and 0.5% of a series of quick ones.
_ROUND_PER_COST, _SERIES_PER_COST = 20, 200


class Saver:
    """Takes checkpoints of the workers' state, keeps the newest in memory, and writes it on request."""

    def __init__(self, plan: Plan, folder: RunFolder, start: Checkpoint | None) -> None:
        self._plan, self._folder = plan, folder
        self.on_disk = start.policy if start else None  # of the newest checkpoint there
        self.callbacks_on_disk: State | None = start.state.get("callbacks") if start else None
        self.newest: Checkpoint | None = None  # of those that were taken here
        self.unsaved = ""  # what that one lacks of the algorithm's or the callbacks' state, if anything
        self._taken_at, self._cost = 0.0, 0.0
        self._written_at = time.monotonic()
        timed = [event["env_steps"] for event in folder.events("checkpoint")[-1:] if event.get("timed")]
        self._timed_step: int | None = timed[0] if timed else None  # of one that was written only because it was time
        folder.checkpoints.pinned = []

    def should_take(self, round_seconds: float) -> bool:
        """Whether to take one after a round that lasted so long."""
        if self.newest is None or round_seconds >= max(_SLOW_SECONDS, _ROUND_PER_COST * self._cost):
            return True
        return time.monotonic() - self._taken_at >= max(_SLOW_SECONDS, _SERIES_PER_COST * self._cost)

    def is_time_to_write(self) -> bool:
        return time.monotonic() - self._written_at >= 60 * self._plan.job.checkpoint.every_minutes

    def take(self, workers: WorkerGroup, counters: Counters, callbacks: CallbackRunner) -> None:
        """Call it between rounds."""
        started, plan = time.monotonic(), self._plan
        # In one process, the arrays are those that training goes on to change.
        (weights, state, segments), counts = copy.deepcopy((workers.state(), vars(counters)))
        policy = plan.saved_policy(weights, counters.env_steps, counters.best_step, self._folder.path)
        self._folder.checkpoints.pinned = segments or []
        self.newest = Checkpoint(policy, {**state, "tally": counts, "callbacks": callbacks.state()}, segments)
        self.unsaved = _unsaved_by_algorithm(state["learner"]) or callbacks.unsaved()
        self._taken_at = time.monotonic()
        self._cost = self._taken_at - started

    def write(self, timed: bool = False) -> bool:
        """Puts the newest on the disk, and says whether it was missing there.

        A `timed` one stays only until the next, so that the clock doesn't decide which checkpoints are kept.
        """
        if self.newest is None or self.newest.policy is self.on_disk:
            return False
        step, keep = self.newest.policy.env_steps, self._plan.job.checkpoint.keep
        replaced = self._timed_step if self._timed_step != step else None
        self._folder.sync_logs()
        self._folder.checkpoints.save(self.newest, keep + 1 if timed else keep, replaces=replaced)
        self._folder.add_event("checkpoint", env_steps=step, **({"timed": True} if timed else {}))
        self.on_disk, self._written_at = self.newest.policy, time.monotonic()
        self.callbacks_on_disk = self.newest.state["callbacks"]
        self._timed_step = step if timed else None
        return True


def _unsaved_by_algorithm(learner: State) -> str:
    states = learner["policies"].values() if "policies" in learner else [learner]
    return next((reason for state in states for reason in state["algorithm"]["lost"]), "")
