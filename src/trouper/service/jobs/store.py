"""The jobs, their queue, events and logs. Every change is one conditional write, so servers need no other lock."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trouper.errors import JobError
from trouper.service.jobs.backend import FIRST, LAST, Backend, Write
from trouper.service.jobs.errors import Fenced, Full, NoSuchJob, Outage, RequestReused, WrongState
from trouper.service.jobs.record import Commit, Event, Grant, Line, Record, State

FORMAT_VERSION = 1
KEPT_EVENTS, KEPT_LINES = 100_000, 10_000  # of each job
_PAGE, _DELETED_AT_ONCE = 100, 1000
_PRIORITY_STRIDE = 2**40  # more than there will be jobs

Rule = Callable[[Record, float], Record]
"""Takes a job and the time, and gives what the job should be. It may be called several times."""


@dataclass
class StatusUpdate:
    """The progress, rows, log lines and files that an attempt has yet to store. Storing them twice does no harm."""

    progress: dict[str, Any] | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    lines: list[tuple[int, str]] = field(default_factory=list)  # with their sequence numbers
    commit: Commit | None = None


@dataclass(frozen=True)
class Running:
    jobs: list[Record]
    claims: str | None  # changes whenever a job starts


class Store:
    def __init__(self, backend: Backend) -> None:
        self._backend, self.place = backend, backend.place
        if (version := self.agree("format", str(FORMAT_VERSION))) != str(FORMAT_VERSION):
            raise JobError(
                f"the job store has format version {version}, and this Trouper reads {FORMAT_VERSION}; upgrade Trouper"
            )

    def agree(self, name: str, offer: str) -> str:
        """The first offer that any server has made under this name."""
        while (value := self._cell(name)) is None:
            self._backend.write(Write({name: None}, {name: offer}))
        return value

    def agreed(self, name: str) -> str | None:
        return self._cell(name)

    def require_writable(self) -> None:
        """Raises `NoRoom` or another `Outage` unless a new job could be stored."""
        self._write(Write())

    def now(self) -> float:
        return self._backend.now()

    def add(self, job: Record, text: str, most_queued: int) -> Record:
        """Gives the job as it is stored, which is an earlier one if its request id has made one."""
        while True:
            counter = self._cell("number")  # Any other submission from here on spoils the write.
            if earlier := self.repeat_of(job.request_id, job.digest) or next(iter(self._records([job.id])), None):
                return earlier
            self.require_room(most_queued)
            now, write = self.now(), Write({"number": counter})
            job = job.but(number=int(counter or 0) + 1, created=now)
            write.cells |= {"number": str(job.number), f"text/{job.id}": text}
            write.cells |= {_request_cell(job.request_id): job.id} if job.request_id else {}
            stored = _describe(write, None, job, now)
            if self._write(write):
                self._backend.settle()
                return stored

    def repeat_of(self, request_id: str, digest: str) -> Record | None:
        job_id = self._cell(_request_cell(request_id)) if request_id else None
        if not (found := self._records([job_id] if job_id else [])):
            return None
        if found[0].digest != digest:
            raise RequestReused(f"this request id made job {job_id}, which differs from this one; choose another id")
        self._backend.settle()
        return found[0]

    def require_room(self, most_queued: int) -> None:
        if self._backend.count("queue") >= most_queued:
            raise Full(f"the queue holds its limit of {most_queued:,} jobs; try later, or have --max-queued raised")

    def get(self, job_id: str) -> Record:
        return self._read(job_id)[1]

    def text(self, job_id: str) -> str:
        if (text := self._cell(f"text/{job_id}")) is None:
            raise NoSuchJob(job_id)
        return text

    def commit(self, job_id: str) -> Commit:
        return Commit.model_validate_json(self._cell(f"commit/{job_id}") or "{}")

    def page(self, states: Iterable[State], name: str, before: int | None, size: int) -> tuple[list[Record], int]:
        """The newest jobs whose numbers are below `before`, and the `before` of the next page, or 0."""
        self._require_intact()
        wanted, after = set(states), FIRST if before is None else -before
        scans = (self._backend.scan(_index(state, name), after, size + 1) for state in wanted or [None])
        found = sorted({entry for scan in scans for entry in scan})
        jobs = self._records([job_id for _, job_id in found[:size]])
        return [job for job in jobs if not wanted or job.state in wanted], -found[size - 1][0] if found[size:] else 0

    def queue(self) -> Iterator[Record]:
        """By priority, and then by age."""
        return (job for job in self._all("queue") if job.state == State.QUEUED)

    def running(self) -> Running:
        claims = self._cell("claims")
        return Running([job for job in self._all(_index(State.RUNNING)) if job.lease], claims)

    def counts(self) -> dict[State, int]:
        return {state: self._backend.count(_index(state)) for state in State}

    def events(self, job_id: str, after: int, until: int = LAST) -> list[Event]:
        found = self._backend.scan(f"events/{job_id}", after, _PAGE)
        return [Event.model_validate_json(item) for sequence, item in found if sequence <= until]

    def lines(self, job_id: str, after: int) -> list[Line]:
        return [Line.model_validate_json(item) for _, item in self._backend.scan(f"lines/{job_id}", after, _PAGE)]

    def change(self, job_id: str, rule: Rule) -> Record:
        job = self._change(job_id, lambda job, now, _: rule(job, now))
        self._backend.settle()
        return job

    def claim(self, job_id: str, seen: Running, server: str, seconds: float, grant: Grant) -> Record:
        """`Fenced` if it is no longer queued, or if a job has started since `seen` and may have taken the room."""

        def rule(job: Record, now: float, write: Write) -> Record:
            if self._cell("claims") != seen.claims:
                raise Fenced
            write.uses_reserve = False
            write.expected["claims"], write.cells["claims"] = seen.claims, str(int(seen.claims or 0) + 1)
            return job.claimed(now, server, seconds, grant)

        job = self._change(job_id, rule)
        self._backend.settle()  # or a token could be given out twice
        return job

    def report(self, job_id: str, token: int, update: StatusUpdate, rule: Rule) -> Record:
        """Stores an attempt's status update and applies its rule, if it holds the lease. Otherwise it is `Fenced`."""

        def fenced(job: Record, now: float, write: Write) -> Record:
            job.held(now, token)
            for row in update.rows:
                if row["env_steps"] > job.row_step:
                    job = _with_event(write, job, now, row=row).but(row_step=row["env_steps"])
            for sequence, text in update.lines:
                if sequence > job.lines:
                    line = Line(sequence=sequence, time=now, attempt=token, text=text)
                    write.added.append((f"lines/{job.id}", sequence, line.model_dump_json()))
                    job = job.but(lines=sequence)
            if job.lines > KEPT_LINES:
                write.removed.append((f"lines/{job.id}", FIRST, job.lines - KEPT_LINES))
            if commit := update.commit:
                write.cells[f"commit/{job.id}"] = commit.model_dump_json()
                job = job.but(summary=commit.summary, folder=commit.folder)
            job = rule(job.but(progress=update.progress or job.progress), now)
            write.uses_reserve = job.lease is None or not (update.rows or update.lines)
            return job

        try:
            job = self._change(job_id, fenced)
        except NoSuchJob:
            raise Fenced from None
        if update.commit:
            self._backend.settle()  # before the files of older commits are removed
        return job

    def delete(self, job_id: str) -> None:
        """Its files, events and lines are noted as `trash`, so that this write is a small one."""
        while True:
            raw, job = self._read(job_id)
            if job.state in (State.QUEUED, State.RUNNING):
                raise WrongState(f"job {job.id} is {job.state}; `trouper jobs cancel` it first")
            cells = [f"{kind}/{job.id}" for kind in ("job", "text", "commit")]
            write = Write({cells[0]: raw}, dict.fromkeys([*cells, _request_cell(job.request_id)]), uses_reserve=True)
            write.removed += [(name, position, position) for name, position in _places(job)]
            write.added.append(("trash", job.number, job.id))
            if self._write(write):
                return self._backend.settle()

    def empty_trash(self, remove: Callable[[str], None]) -> None:
        for number, job_id in self._backend.scan("trash", FIRST, _PAGE):
            try:
                remove(job_id)
            finally:  # A full store gets its room back even while the run folders are out of reach.
                for name in (f"events/{job_id}", f"lines/{job_id}"):
                    while found := self._backend.scan(name, FIRST, _DELETED_AT_ONCE):
                        self._write(Write(removed=[(name, FIRST, found[-1][0])], uses_reserve=True))
            self._write(Write(removed=[("trash", number, number)], uses_reserve=True))

    def _change(self, job_id: str, rule: Callable[[Record, float, Write], Record]) -> Record:
        while True:
            raw, old = self._read(job_id)
            now, write = self.now(), Write({f"job/{job_id}": raw}, uses_reserve=True)
            if (new := rule(old, now, write)) == old and not write.cells:
                return old
            new = _describe(write, old, new, now)
            if self._write(write):
                return new

    def _write(self, write: Write) -> bool:
        write.expected["format"] = str(FORMAT_VERSION)
        if self._backend.write(write):
            return True
        self._require_intact()
        return False

    def _require_intact(self) -> None:
        if self._cell("format") != str(FORMAT_VERSION):
            raise Outage(
                f"the job store at {self.place} has come back empty, so it has lost its jobs. Restore it from a "
                "backup, or restart the server to begin a new one"
            )

    def _read(self, job_id: str) -> tuple[str, Record]:
        if (raw := self._cell(f"job/{job_id}") if job_id.isalnum() else None) is None:
            self._require_intact()
            raise NoSuchJob(job_id)
        return raw, Record.model_validate_json(raw)

    def _cell(self, name: str) -> str | None:
        return self._backend.read([name])[0]

    def _records(self, ids: Sequence[str]) -> list[Record]:
        return [Record.model_validate_json(raw) for raw in self._backend.read([f"job/{i}" for i in ids]) if raw]

    def _all(self, name: str) -> Iterator[Record]:
        after = FIRST
        while found := self._backend.scan(name, after, _PAGE):
            yield from self._records([job_id for _, job_id in found])
            after = found[-1][0]


def _describe(write: Write, old: Record | None, new: Record, now: float) -> Record:
    """Adds a job to the write, with its places in the indexes, and an event if its state has changed."""
    if old is None or (old.state, old.reason) != (new.state, new.reason):
        new = _with_event(write, new, now, state=new.state, reason=new.reason)
    before, after = _places(old) if old else set(), _places(new)
    write.removed += [(name, position, position) for name, position in before - after]
    write.added += [(name, position, new.id) for name, position in after - before]
    write.cells[f"job/{new.id}"] = new.model_dump_json()
    return new


def _with_event(write: Write, job: Record, now: float, **fields: Any) -> Record:
    event, name = Event(sequence=job.events + 1, time=now, **fields), f"events/{job.id}"
    write.added.append((name, event.sequence, event.model_dump_json()))
    if event.sequence > KEPT_EVENTS:
        write.removed.append((name, FIRST, event.sequence - KEPT_EVENTS))
    return job.but(events=event.sequence)


def _places(job: Record) -> set[tuple[str, int]]:
    places = {(_index(state, name), -job.number) for state in (None, job.state) for name in ("", job.name)}
    return places | ({("queue", job.number - job.priority * _PRIORITY_STRIDE)} if job.state == State.QUEUED else set())


def _index(state: State | None, name: str = "") -> str:
    return f"jobs/{state or 'any'}/{name and _hashed(name)}"


def _request_cell(request_id: str) -> str:
    return f"request/{_hashed(request_id)}"


def _hashed(text: str) -> str:
    """Users' text is never part of a key."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]
