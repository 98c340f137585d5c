"""Watching a run's worker processes: it shows what they print, and ends those that are frozen.

The runner then recovers from a frozen worker as from any that was lost. A worker that computes is never ended here.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from trouper.runtime.probe import Activity, ProbeRequest, ProbeResult, WorkerProcess

_PAUSE_SECONDS = 1.0  # Time is counted in these pauses, so that a suspended machine doesn't count.
_STOPPED_SECONDS = 15
_LEAST_BLOCKED_SECONDS = 300
_BUSY_CPU_SHARE = 0.25  # An idle Ray worker uses a few percent.
_FIRST_LINES, _LINES_PER_SECOND, _LAST_LINES, _LONGEST_LINE = 500, 2, 30, 2000
_SECONDS_BETWEEN_NOTES = 30

Ask = Callable[[list[ProbeRequest]], list[ProbeResult | None]]
"""Puts each question on its node. A node that doesn't answer in time gives None."""


@dataclass(eq=False)
class WatchedWorker:
    """What the monitor remembers about one worker between probes."""

    name: str
    address: WorkerProcess | None = None  # once its process has started
    offset: int = 0
    activity: Activity | None = None
    stopped_seconds: float = 0
    blocked_seconds: float = 0
    verdict: str = ""  # why it was ended


class _Printer:
    """Prints workers' lines on standard error, at a rate that leaves a log readable."""

    def __init__(self) -> None:
        self._allowance = float(_FIRST_LINES)
        self._skipped_bytes, self._seconds_to_note = 0, 0.0

    def show(self, name: str, answer: ProbeResult, last: bool) -> None:
        lines, count = answer.text.splitlines(), int(self._allowance)
        shown = lines[-max(count, _LAST_LINES) :] if last else lines[:count]
        self._allowance = max(0.0, self._allowance - len(shown))
        self._skipped_bytes += (
            answer.skipped + sum(len(line) + 1 for line in lines) - sum(len(line) + 1 for line in shown)
        )
        for line in shown:
            _print(f"({name}) {line[:_LONGEST_LINE]}")

    def after_pause(self) -> None:
        self._allowance = min(_FIRST_LINES, self._allowance + _LINES_PER_SECOND * _PAUSE_SECONDS)
        self._seconds_to_note -= _PAUSE_SECONDS
        if self._seconds_to_note <= 0:
            self.note_skipped()

    def note_skipped(self) -> None:
        if self._skipped_bytes:
            _print(
                f"(workers) {self._skipped_bytes:,} more bytes of output were left out; resources.actors=0 shows all"
            )
            self._skipped_bytes, self._seconds_to_note = 0, _SECONDS_BETWEEN_NOTES


def _print(line: str) -> None:
    with suppress(OSError, UnicodeError):  # A reader that has gone away is no reason to stop watching.
        print(line, file=sys.stderr, flush=True)


class Monitor:
    def __init__(self, located: Callable[[], list[WatchedWorker]], ask: Ask) -> None:
        """`located` gives the current workers, with an address for each whose process has started."""
        self._located, self._ask, self._printer = located, ask, _Printer()
        self._blocked_limit = float(_LEAST_BLOCKED_SECONDS)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="trouper-monitor", daemon=True)
        self._thread.start()

    def allow_waits_of(self, seconds: float) -> None:
        """An env's own time-out must come first, since that has a traceback."""
        self._blocked_limit = max(self._blocked_limit, 1.5 * seconds)

    def dismiss(self, workers: list[WatchedWorker]) -> None:
        """Shows the last output of these, which `located` no longer gives."""
        with self._lock:
            self._look(workers, last=True)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._printer.note_skipped()

    def _run(self) -> None:
        while not self._closed.wait(_PAUSE_SECONDS):
            with self._lock:
                self._judge(self._look(self._located(), last=False))
                self._printer.after_pause()

    def _look(self, workers: list[WatchedWorker], last: bool) -> dict[WatchedWorker, Activity]:
        questions = {
            worker: ProbeRequest(worker.address, worker.offset, bool(worker.verdict and worker.activity), last)
            for worker in workers
            if worker.address
        }
        activities = {}
        for worker, answer in zip(questions, self._ask(list(questions.values())), strict=True):
            if answer is None:
                continue
            self._printer.show(worker.name, answer, last)
            worker.offset = answer.offset
            if answer.activity and not worker.verdict:
                activities[worker] = answer.activity
            else:
                worker.activity = None
        return activities

    def _judge(self, activities: dict[WatchedWorker, Activity]) -> None:
        """A worker that is blocked may be waiting for another, so it counts only while none of them computes."""
        pairs = [(worker.activity, now) for worker, now in activities.items() if worker.activity]
        is_quiet = all(now.cpu_seconds - before.cpu_seconds < _BUSY_CPU_SHARE * _PAUSE_SECONDS for before, now in pairs)
        limit = self._blocked_limit
        for worker, now in activities.items():
            is_blocked = is_quiet and worker.activity is not None and worker.activity.switches == now.switches
            worker.blocked_seconds = worker.blocked_seconds + _PAUSE_SECONDS if is_blocked else 0
            worker.stopped_seconds = worker.stopped_seconds + _PAUSE_SECONDS if now.is_stopped else 0
            worker.activity = now
            if worker.stopped_seconds >= _STOPPED_SECONDS:
                worker.verdict = f"it was frozen by a signal for {_STOPPED_SECONDS} s"
            elif worker.blocked_seconds >= limit:
                worker.verdict = (
                    f"it was blocked for {limit:g} s while no worker computed. If it was only waiting, raise "
                    "rollout.timeout_s"
                )
                self._blocked_limit = 2 * limit  # so that a wait that does end is sooner or later let be
