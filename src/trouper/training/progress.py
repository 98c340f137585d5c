"""Telling the observers how fast a run goes, also while no round ends."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from trouper.experience import Totals, add_totals
from trouper.spec.job import Job
from trouper.telemetry.observer import Observer, Progress
from trouper.training.counters import BUSY_SHARES, Counters

log = logging.getLogger(__name__)

_SMOOTHING_SECONDS = 5.0
_PAUSE_SECONDS = 1.0
# The rate shows as 0, and then a warning comes, once the wait passes both so many seconds and so many rounds.
_STALE = 5.0, 3
_ALARMING = 60.0, 10


class ProgressMeter:
    """Reports a run's progress and smoothed rates, and a rate of 0 while it is stalled."""

    def __init__(self, job: Job, observer: Observer) -> None:
        self._job, self._observer = job, observer
        self._rates: Totals = {}
        self.ratings: dict[str, float] = {}
        self._is_evaluating = False
        self._lock = threading.Lock()
        self._shown: Progress | None = None
        self._waited, self._round_seconds, self._has_warned = 0.0, 0.0, False

    def add(self, rates: Totals, seconds: float) -> None:
        """Counts a round that took so long."""
        fade = math.exp(-seconds / _SMOOTHING_SECONDS)
        self._rates = {name: [amount * fade, time * fade] for name, (amount, time) in self._rates.items()}
        add_totals(self._rates, rates)
        with self._lock:
            self._waited, self._round_seconds, self._has_warned = 0.0, seconds, False

    def show(self, counters: Counters, last: bool) -> None:
        job = self._job
        rates = {name: amount / seconds for name, (amount, seconds) in self._rates.items()}
        rate = rates.get("steps_per_second", 0.0)
        left = (min(job.steps, job.stop.at_step or job.steps) - counters.env_steps) / rate if rate else 0.0
        if job.stop.minutes:
            left = min(left, 60 * job.stop.minutes - counters.seconds)
        with self._lock:
            self._shown = Progress(
                env_steps=counters.env_steps,
                total_steps=job.steps,
                episode_return=counters.mean_return,
                steps_per_second=rate,
                seconds_left=0 if last else max(0, left),
                busy={who: min(1, rates[name]) for name, who in BUSY_SHARES.items() if name in rates},
                last=last,
                ratings=self.ratings,
                eval_return=counters.eval_return,
            )
            self._waited = 0.0
            self._observer.progress(self._shown)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """An evaluation may take any time, so it prompts no warning."""
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating, self._waited = False, 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile, a thread reports the stalls."""

        def watch() -> None:
            while not ended.wait(_PAUSE_SECONDS):
                with self._lock:
                    self._after_pause()

        ended, thread = threading.Event(), threading.Thread(target=watch, name="trouper-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _after_pause(self) -> None:
        self._waited += _PAUSE_SECONDS  # and not the clock's time, which includes any for which the run was suspended
        if self._shown is None or self._shown.last:
            return
        if self._shown.steps_per_second and self._has_waited(*_STALE):
            self._shown = replace(self._shown, steps_per_second=0.0, busy=dict.fromkeys(self._shown.busy, 0.0))
            self._observer.progress(self._shown)
        if self._has_waited(*_ALARMING) and not (self._has_warned or self._is_evaluating):
            self._has_warned = True
            log.warning(
                f"no round has ended for {self._waited:.0f} s, and the one before took {self._round_seconds:.2g} s. "
                "The run goes on waiting while a worker computes, and replaces one that is frozen"
            )

    def _has_waited(self, seconds: float, rounds: int) -> bool:
        return self._waited >= max(seconds, rounds * self._round_seconds)
