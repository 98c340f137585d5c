"""What the store holds about a job, and the rules by which it changes. Each rule takes the store's time."""

import math
from enum import StrEnum
from typing import Any, Self

from trouper.service.jobs.data import Data
from trouper.service.jobs.errors import Fenced, WrongState
from trouper.service.jobs.grants import Demand, Grant, Lease
from trouper.training.allowance import Footprint
from trouper.units import format_count

ADMIN = "admin"  # the user of the server's own token
ITS_TURN = "it waits for its turn, by priority, fair share and then age"
MOST_PRIORITY = 1000
SECONDS_TO_SHRINK = 8  # for an urgent job. One that takes longer, as one with long rounds may, is suspended instead.
_LONGEST_DELAY_SECONDS = 60
_LONGEST_NOTE = 200


class State(StrEnum):
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    @property
    def ended(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Record(Data):
    id: str
    number: int = 0  # in the order of submission
    owner: str = ADMIN
    name: str = ""
    env: str = ""
    algorithm: str = ""
    priority: int = 0
    request_id: str = ""
    digest: str = ""  # of what was submitted
    has_code: bool = False
    parent: str | None = None  # the job that it continues from
    demand: Demand = Demand()
    inexact: str = ""  # why a resume would not be exact, if it is known that it would not

    state: State = State.QUEUED
    reason: str = ITS_TURN
    stopping_as: State | None = None
    stopping_because: str = ""  # if that is the scheduler's doing. It is kept while the job waits.
    created: float = 0
    queued: float = 0  # most recently
    started: float | None = None
    ended: float | None = None

    attempts: int = 0
    losses: int = 0  # of runners, since it was submitted or last resumed
    not_before: float = 0
    lease: Lease | None = None
    earlier_seconds: float = 0  # for which its attempts that have ended ran
    shrinks: int = 0
    suspensions: int = 0

    progress: dict[str, Any] | None = None
    summary: dict[str, Any] | None = None
    folder: str = ""  # the key of its run folder, while that is whole under its own names
    code_bytes: int = 0  # that it stores, like the next
    run_bytes: int = 0
    events: int = 0  # like the next two, the last sequence number
    lines: int = 0
    notes: int = 0
    last_note: str = ""
    row_step: int = 0  # of the last row among its events

    @property
    def cpu_range(self) -> tuple[int, int]:
        """The fewest CPUs that it can run on, and the most that it has use for."""
        if footprint := self.lease and self.lease.footprint:
            most = min(footprint.most_cpus, self.demand.cpus)
            return min(footprint.least_cpus, most), most
        return self.demand.least_cpus, self.demand.cpus

    def seconds_run(self, now: float) -> float:
        return self.earlier_seconds + (max(0, now - self.lease.started) if self.lease else 0)

    def noted(self, text: str) -> Self:
        """Adds a line to its history. Each write can add one."""
        return self.but(notes=self.notes + 1, last_note=text)

    def claimed(self, now: float, server: str, seconds: float, grant: Grant) -> Self:
        if self.state != State.QUEUED:
            raise Fenced
        lease = Lease(
            token=self.attempts + 1, server=server, until=now + seconds, grant=grant, started=now, resized=now
        )
        job = self._in(State.RUNNING, now).but(attempts=lease.token, lease=lease, started=self.started or now)
        if self.progress:  # A runner that was lost may have trained beyond the checkpoint that this one starts from.
            job = job.but(progress=self.progress | {"env_steps": self._saved_steps})
        verb, gap = "resumed" if self.attempts else "started", f", ahead of job {', '.join(grant.passed)}"
        return job.noted(f"{verb} on {self._size(grant)}" + gap * bool(grant.passed))

    def resized(self, now: float, token: int, grant: Grant, why: str, seconds: float) -> Self:
        """`why` is empty unless it gives CPUs up to others. It has `seconds` to end the actors that it has too many."""
        old = self._running(now, token)
        is_tighter = not grant.is_whole_pool and (grant.cpus < old.grant.cpus or old.grant.is_whole_pool)
        deadline = min(now + seconds, old.shrink_by or math.inf) if is_tighter else old.shrink_by
        job = self.but(lease=old.but(grant=grant, resized=now, shrink_by=deadline))
        if why:
            job = job.but(shrinks=self.shrinks + 1, reason=f"it has shrunk to {self._size(grant)}, {why}")
            return job.noted(f"shrunk to {self._size(grant)}, {why}")
        if grant.cpus > old.grant.cpus:
            reason = f"it has grown to {self._size(grant)}" * (grant.cpus < self.cpu_range[1] and bool(self.reason))
            return job.but(reason=reason).noted(f"grown to {self._size(grant)}")
        return job

    def measured(self, now: float, footprint: Footprint | None) -> Self:
        """Takes what its runner last said of its workers. Until it has said anything, it has started none."""
        assert self.lease
        allowed = self.lease.grant.allowed_cpus
        is_within = footprint is None or allowed is None or footprint.cpus <= max(allowed, footprint.least_cpus)
        deadline = self.lease.shrink_by or now + SECONDS_TO_SHRINK
        lease = self.lease.but(footprint=footprint, shrink_by=None if is_within else deadline)
        if not footprint:
            return self.but(lease=lease)
        demand = self.demand.but(spare_cpus=max(0, self.demand.cpus - footprint.least_cpus))  # for its next start
        return self.but(
            lease=lease, demand=demand, inexact=footprint.inexact if footprint.is_training else self.inexact
        )

    def suspended(self, now: float, token: int, why: str) -> Self:
        """It is to save and go back in the queue, which uses up no retry."""
        self._running(now, token)
        cost = f"; its resume won't be exact, because {self.inexact}" * bool(self.inexact)
        job = self.but(stopping_as=State.QUEUED, stopping_because=f"it was suspended {why}")
        return job.but(reason=job.stopping_because, suspensions=self.suspensions + 1).noted(f"suspended {why}{cost}")

    def timed_out(self, now: float, why: str) -> Self:
        """It is to save and fail, so that it can be resumed once its quota allows."""
        if self.state == State.QUEUED:
            return self.finished(now, State.FAILED, why)
        if self.state != State.RUNNING or self.stopping_as:
            raise Fenced
        return self.but(stopping_as=State.FAILED, stopping_because=why, reason=why)

    def held(self, now: float, token: int) -> Lease:
        if not self.lease or self.lease.token != token or self.lease.until <= now:
            raise Fenced
        return self.lease

    def finished(self, now: float, state: State, reason: str = "") -> Self:
        """Its run has succeeded or failed, even if it was being stopped."""
        summary = reason.partition("\n")[0][:_LONGEST_NOTE]
        return self._in(state, now, reason).noted(state.lower() + f": {summary}" * bool(summary))

    def stopped(self, now: float) -> Self:
        """Its runner ended because it was asked to: by a user, by the scheduler, or by a server that is stopping."""
        state, why = self.stopping_as or State.QUEUED, self.stopping_because
        if state == State.FAILED:
            return self.finished(now, state, why)
        if state != State.QUEUED:
            return self._in(state, now)
        job = self._in(state, now, why or ITS_TURN).but(stopping_because=why)
        return job.noted(f"queued again at step {self._saved_steps:,}")

    def stopped_unsaved(self, now: float, why: str) -> Self:
        """Its runner was asked to stop, and ended before it had saved. The reason says what that has cost."""
        trained, saved = (self.progress or {}).get("env_steps", 0), self._saved_steps
        if trained <= saved:
            return self.stopped(now)
        kept = f"its last checkpoint is at step {saved:,}" if saved else "it has no checkpoint"
        loss = f"it was not saved at step {trained:,}, because {why}; {kept}"
        return self.stopped(now).but(
            reason="; ".join(filter(None, [self.stopping_because, loss])), last_note=loss, notes=self.notes + 1
        )

    def lost(self, now: float, why: str, retries: int) -> Self:
        if self.stopping_as:
            return self.stopped_unsaved(now, why)
        after = self.but(losses=self.losses + 1)
        if after.losses > retries:
            advice = f"It has lost {after.losses} runner{'s' * (after.losses > 1)}; `trouper jobs resume` tries again"
            return after.finished(now, State.FAILED, f"{why}. {advice}")
        delay, reason = min(2**self.losses - 1, _LONGEST_DELAY_SECONDS), f"{why}; retry {after.losses} of {retries}"
        return after._in(State.QUEUED, now, reason).but(not_before=now + delay).noted(reason[-_LONGEST_NOTE:])

    def cancelled(self, now: float) -> Self:
        if self.state in (State.SUCCEEDED, State.FAILED):
            raise WrongState(f"job {self.id} has {self.state.lower()} already; `trouper jobs delete` removes it")
        return self._to_stop(State.CANCELLED, now)

    def paused(self, now: float) -> Self:
        if self.state.ended or self.stopping_as == State.CANCELLED:
            raise WrongState(f"job {self.id} is {self.stopping_as or self.state}, so there is nothing to pause")
        return self._to_stop(State.PAUSED, now)

    def resumed(self, now: float) -> Self:
        if (state := self.stopping_as or self.state) in (State.SUCCEEDED, State.CANCELLED):
            raise WrongState(f"job {self.id} is {state}; to go on, download it and use `trouper resume`")
        if self.state in (State.PAUSED, State.FAILED):
            return self._in(State.QUEUED, now, ITS_TURN).but(losses=0, not_before=0)
        return self.but(stopping_as=State.QUEUED) if self.stopping_as == State.PAUSED else self

    def waiting(self, reason: str) -> Self:
        if self.stopping_because:
            reason = f"{self.stopping_because}; {reason}"
        return self.but(reason=reason) if self.state == State.QUEUED and reason != self.reason else self

    @property
    def _saved_steps(self) -> int:
        return int((self.summary or {}).get("env_steps", 0))

    def _running(self, now: float, token: int) -> Lease:
        if self.stopping_as:
            raise Fenced
        return self.held(now, token)

    def _size(self, grant: Grant) -> str:
        most = self.cpu_range[1]
        is_partial = grant.cpus < most and not grant.is_whole_pool
        return f"{grant.cpus} of its {most} CPUs" if is_partial else format_count(grant.cpus, "CPU")

    def _to_stop(self, state: State, now: float) -> Self:
        if self.state == state:
            return self
        if self.state == State.RUNNING:
            return self.but(stopping_as=state, stopping_because="", reason="")
        return self._in(state, now)

    def _in(self, state: State, now: float, reason: str = "") -> Self:
        return self.but(
            state=state,
            reason=reason,
            stopping_as=None,
            stopping_because="",
            lease=None,
            earlier_seconds=self.seconds_run(now),
            queued=now if state == State.QUEUED else self.queued,
            ended=now if state.ended else None,
        )
