"""Recording the failures of a run's workers, and deciding when to stop retrying."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trouper.errors import EnvFault, RetryableError, RunError, WorkerLost
from trouper.runtime.base import Process
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.observer import Observer
from trouper.training.provenance import Inputs, changes_on_disk
from trouper.training.signals import StopRequest

log = logging.getLogger(__name__)

_RECENT_SECONDS = 600
# How often a failure of one worker or shard is retried: while the run gets no further, and in the recent time.
# Machines come and go, so a process gets more retries than an env.
_LIMITS = {EnvFault: (3, 5), WorkerLost: (8, 30)}


@dataclass(frozen=True)
class _Entry:
    time: float
    furthest: int
    message: str


class Incidents:
    def __init__(
        self, folder: RunFolder, stop: StopRequest, inexact: list[str], observer: Observer, inputs: Inputs
    ) -> None:
        self._folder, self.stop, self.inexact, self._observer = folder, stop, inexact, observer
        self._inputs, self._reported = inputs, set[str]()
        observer.restarted(folder.restarts)
        self._env_steps = self._furthest = 0
        self.seconds = 0.0  # for which the run has trained
        self._entries: defaultdict[str, list[_Entry]] = defaultdict(list)

    def at(self, env_steps: int, seconds: float) -> None:
        self.seconds = seconds
        self._env_steps, self._furthest = env_steps, max(self._furthest, env_steps)

    def started(self, role: str, process: Process) -> None:
        self._folder.add_event("started", role=role, **process.shown)
        provenance = self._inputs.provenance
        computes = role in ("learner", "actor", "inference")
        if computes and provenance.cpu is None:
            provenance.cpu = process.cpu
            self._folder.write_provenance(self._inputs.record())
        elif computes and provenance.cpu != process.cpu:
            self._report_once([f"the kind of CPU went from {provenance.cpu} to {process.cpu}"])

    def check_files(self) -> None:
        """Call it when workers have started in mid-run, since they get the user's files as they are by then."""
        self._report_once(changes_on_disk(self._inputs.record()))

    def moved(self, shards: Sequence[int], to: Process) -> None:
        self._folder.add_event("moved", env_steps=self._env_steps, shards=list(shards), node=to.node)
        self.check_files()

    def evacuated(self) -> None:
        log.warning("a node is leaving, so the run has been saved, and its workers start anew on the others")
        self._folder.add_event("evacuated", env_steps=self._env_steps)
        self.check_files()

    def rebuilt(self, reasons: list[str]) -> None:
        """Takes the reasons why what was rebuilt may differ from what was lost."""
        for reason in dict.fromkeys(filter(None, reasons)):
            log.warning(f"from here on, the run is not exact: {reason}")
            self._folder.add_event("inexact", env_steps=self._env_steps, reason=reason)
            if (entry := f"at step {self._env_steps}: {reason}") not in self.inexact:
                self.inexact.append(entry)

    def _report_once(self, reasons: list[str]) -> None:
        self.rebuilt([reason for reason in reasons if reason not in self._reported])
        self._reported.update(reasons)

    def record_retry(self, failure: RetryableError, remedy: str) -> None:
        """Records that a failure will be retried. If it has come too often, raises the `RunError` that ends the run."""
        now, message = time.monotonic(), str(failure)
        entries = [*self._entries[failure.culprit], _Entry(now, self._furthest, message)]
        stuck = [entry for entry in entries if entry.furthest == self._furthest]
        recent = [entry for entry in entries if now - entry.time < _RECENT_SECONDS]
        self._entries[failure.culprit] = max(stuck, recent, key=len)
        spans = ("in a row", f"in {_RECENT_SECONDS // 60} minutes")
        for series, limit, span in zip((stuck, recent), _LIMITS[type(failure)], spans, strict=True):
            if len(series) > limit:
                # A rebuild may fail for a reason of its own, which would hide the cause.
                first = series[0].message
                earlier = f" The first time:\n{first}" * (first.splitlines()[-1] != message.splitlines()[-1])
                ending = f"{failure.culprit.capitalize()} failed {len(series)} times {span}, so the run ends."
                raise RunError(f"{message}\n{ending}{earlier}") from failure.__cause__
        log.warning(f"{message}\n{remedy.capitalize()}.")
        self._folder.add_event("lost", env_steps=self._env_steps, what=failure.culprit, reason=message, remedy=remedy)
        self.check_files()
        self._observer.restarted(self._folder.restarts)
