"""What the store holds about a job, and the rules by which it changes. Each rule takes the store's time."""

from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from trouper.service.jobs.errors import Fenced, WrongState

ITS_TURN = "it waits for its turn, by priority and then age"
_LONGEST_DELAY_SECONDS = 60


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


class Data(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    def but(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class Demand(Data):
    """What a job would use. It makes do with fewer CPUs, and with `least_gpus`."""

    cpus: int = 1
    gpus: int = 0
    least_gpus: int = 0
    gpu_share: float = 1.0  # of each
    memory: int = 0  # bytes


class Grant(Data):
    """What is set aside for a running job."""

    pool: str  # the cluster, or the machine, that it comes from
    cpus: int
    gpus: tuple[int, ...] = ()  # which of the pool's
    gpu_share: float = 1.0  # of each
    memory: int = 0


class Lease(Data):
    token: int  # the attempt's number, which only rises
    server: str
    until: float
    grant: Grant
    node: str = ""
    pid: int = 0


class Record(Data):
    id: str
    number: int = 0  # in the order of submission
    name: str = ""
    env: str = ""
    algorithm: str = ""
    priority: int = 0
    request_id: str = ""
    digest: str = ""  # of what was submitted
    has_code: bool = False
    demand: Demand = Demand()

    state: State = State.QUEUED
    reason: str = ITS_TURN
    stopping_as: State | None = None
    created: float = 0
    started: float | None = None
    ended: float | None = None

    attempts: int = 0
    losses: int = 0  # of runners, since it was submitted or last resumed
    not_before: float = 0
    lease: Lease | None = None

    progress: dict[str, Any] | None = None
    summary: dict[str, Any] | None = None
    folder: str = ""  # the key of its run folder, while that is whole under its own names
    events: int = 0  # like the next, the last sequence number
    lines: int = 0
    row_step: int = 0  # of the last row among its events

    def claimed(self, now: float, server: str, seconds: float, grant: Grant) -> Self:
        if self.state != State.QUEUED:
            raise Fenced
        lease = Lease(token=self.attempts + 1, server=server, until=now + seconds, grant=grant)
        return self._in(State.RUNNING, now).but(attempts=lease.token, lease=lease, started=self.started or now)

    def held(self, now: float, token: int) -> Lease:
        if not self.lease or self.lease.token != token or self.lease.until <= now:
            raise Fenced
        return self.lease

    def finished(self, now: float, state: State, reason: str = "") -> Self:
        """Its run has succeeded or failed, even if it was being stopped."""
        return self._in(state, now, reason)

    def stopped(self, now: float) -> Self:
        """Its runner ended because it was asked to, by a user or by a server that is stopping."""
        state = self.stopping_as or State.QUEUED
        return self._in(state, now, ITS_TURN * (state == State.QUEUED))

    def stopped_unsaved(self, now: float, why: str) -> Self:
        """Its runner was asked to stop, and ended before it had saved. The reason says what that has cost."""
        trained, saved = ((figures or {}).get("env_steps", 0) for figures in (self.progress, self.summary))
        if trained <= saved:
            return self.stopped(now)
        kept = f"its last checkpoint is at step {saved:,}" if saved else "it has no checkpoint"
        return self.stopped(now).but(reason=f"it was not saved at step {trained:,}, because {why}; {kept}")

    def lost(self, now: float, why: str, retries: int) -> Self:
        if self.stopping_as:
            return self.stopped_unsaved(now, why)
        after = self.but(losses=self.losses + 1)
        if after.losses > retries:
            advice = f"It has lost {after.losses} runner{'s' * (after.losses > 1)}; `trouper jobs resume` tries again"
            return after._in(State.FAILED, now, f"{why}. {advice}")
        delay = min(2**self.losses - 1, _LONGEST_DELAY_SECONDS)
        return after._in(State.QUEUED, now, f"{why}; retry {after.losses} of {retries}").but(not_before=now + delay)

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
        return self.but(stopping_as=State.QUEUED) if self.stopping_as else self

    def waiting(self, reason: str) -> Self:
        return self.but(reason=reason) if self.state == State.QUEUED else self

    def _to_stop(self, state: State, now: float) -> Self:
        if self.state == state:
            return self
        return self.but(stopping_as=state) if self.state == State.RUNNING else self._in(state, now)

    def _in(self, state: State, now: float, reason: str = "") -> Self:
        return self.but(state=state, reason=reason, stopping_as=None, lease=None, ended=now if state.ended else None)


class StoredFile(Data):
    key: str  # in the archive
    size: int
    sha256: str


class Commit(Data):
    """A run folder as it stood at one moment."""

    files: dict[str, StoredFile] = {}  # by path in the folder
    folder: str = ""  # as in `Record`
    summary: dict[str, Any] | None = None

    @property
    def keys(self) -> set[str]:
        return {file.key for file in self.files.values()}


class Event(Data):
    """A change of state, or else a row of metrics."""

    sequence: int
    time: float
    state: State | None = None
    reason: str = ""
    row: dict[str, Any] | None = None


class Line(Data):
    sequence: int
    time: float
    attempt: int
    text: str
