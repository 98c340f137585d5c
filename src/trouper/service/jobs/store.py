"""The jobs, their queue, events and logs. Every change is one conditional write, so servers need no other lock."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trouper.errors import ServerFull
from trouper.service.jobs import indexes
from trouper.service.jobs.backend import FIRST, LAST, Backend, Write
from trouper.service.jobs.database import hashed
from trouper.service.jobs.errors import Fenced, NoSuchJob, RequestReused, WrongState
from trouper.service.jobs.migration import opened_database
from trouper.service.jobs.outputs import Commit, Event, Line, Note
from trouper.service.jobs.record import ADMIN, Record, State
from trouper.service.jobs.usage import Usage, count_usage, read_usage
from trouper.service.users.audit import AuditLog, Change
from trouper.service.users.directory import Directory

KEPT_EVENTS, KEPT_LINES, KEPT_NOTES = 100_000, 10_000, 50  # of each job
_PAGE, _DELETED_AT_ONCE = 100, 1000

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
    claims: str | None  # changes whenever a job starts or is resized


class Store:
    def __init__(self, backend: Backend) -> None:
        self._database, self.place = opened_database(backend), backend.place
        self.audit = AuditLog(self._database)
        self.users = Directory(self._database, self.audit)
        self._queued: dict[str, Record] = {}  # by their items in the queue. It is replaced, never changed.

    def agree(self, name: str, offer: str) -> str:
        """The first offer that any server has made under this name."""
        while (value := self._database.cell(name)) is None:
            self._database.write(Write({name: None}, {name: offer}))
        return value

    def agreed(self, name: str) -> str | None:
        return self._database.cell(name)

    def require_writable(self) -> None:
        """Raises `NoRoom` or another `Outage` unless a new job could be stored."""
        self._database.write(Write())

    def now(self) -> float:
        return self._database.now()

    def add(self, job: Record, text: str, most_queued: int) -> Record:
        """Gives the job as it is stored, which is an earlier one if its request id has made one."""
        while True:
            counter = self._database.cell("number")  # Any other submission from here on spoils the write.
            if earlier := self.repeat_of(job.owner, job.request_id, job.digest) or next(
                iter(self._records([job.id])), None
            ):
                return earlier
            self.require_room(job.owner, most_queued)
            now, write = self.now(), Write({"number": counter})
            new = job.but(number=int(counter or 0) + 1, created=now, queued=now).noted(f"submitted by {job.owner}")
            write.cells |= {"number": str(new.number), f"text/{job.id}": text}
            write.cells |= {_request_cell(job.owner, job.request_id): job.id} if job.request_id else {}
            self.audit.add(write, submission_of(job))
            stored = self._describe(write, None, new, now)
            if self._database.write(write):
                self._database.settle()
                return stored

    def repeat_of(self, owner: str, request_id: str, digest: str) -> Record | None:
        job_id = self._database.cell(_request_cell(owner, request_id)) if request_id else None
        if not (found := self._records([job_id] if job_id else [])):
            return None
        if found[0].digest != digest:
            raise RequestReused(f"this request id made job {job_id}, which differs from this one; choose another id")
        self._database.settle()
        return found[0]

    def require_room(self, owner: str, most_queued: int) -> None:
        if self.count(State.QUEUED, owner) >= most_queued:
            raise ServerFull(
                f"the queue holds its limit of {most_queued:,} jobs for {owner}; try later, or have the user's quota "
                "or the server's --max-queued raised"
            )

    def get(self, job_id: str) -> Record:
        return self._read(job_id)[1]

    def text(self, job_id: str) -> str:
        if (text := self._database.cell(f"text/{job_id}")) is None:
            raise NoSuchJob(job_id)
        return text

    def commit(self, job_id: str) -> Commit:
        return Commit.model_validate_json(self._database.cell(f"commit/{job_id}") or "{}")

    def page(
        self, states: Iterable[State], name: str, before: int | None, size: int, owner: str = ""
    ) -> tuple[list[Record], int]:
        """The newest jobs whose numbers are below `before`, and the `before` of the next page, or 0."""
        self._database.require_intact()
        wanted, after = set(states), FIRST if before is None else -before
        index, key = (indexes.by_owner, owner) if owner and not name else (indexes.by_name, name)
        scans = (self._database.scan(index(state, key), after, size + 1) for state in wanted or [None])
        found = sorted({entry for scan in scans for entry in scan})
        jobs = [
            job for job in self._records([job_id for _, job_id in found[:size]]) if not wanted or job.state in wanted
        ]
        jobs = [job for job in jobs if owner.lower() in ("", job.owner.lower())]
        return jobs, -found[size - 1][0] if found[size:] else 0

    def queue(self) -> list[Record]:
        """By priority, and then by age."""
        items, known = list(self._database.items(indexes.QUEUE)), self._queued
        fresh = self._records([item.partition(" ")[0] for item in items if item not in known])
        by_id = {job.id: job for job in fresh if job.state == State.QUEUED}
        found = {item: job for item in items if (job := known.get(item) or by_id.get(item.partition(" ")[0]))}
        self._queued = found
        return list(found.values())

    def running(self) -> Running:
        claims, ids = self._database.cell("claims"), list(self._database.items(indexes.by_name(State.RUNNING)))
        return Running([job for job in self._records(ids) if job.lease], claims)

    def ended_before(self, time: float, after: int) -> list[tuple[int, str]]:
        """A page of the jobs that had ended by then, each with the `after` of the jobs that follow it."""
        found = self._database.scan(indexes.ENDED, after, _PAGE)
        return [(position, job_id) for position, job_id in found if position < indexes.ending_position(time)]

    def awaited_parents(self) -> dict[str, str]:
        """The jobs whose checkpoints an unfinished one has yet to copy, each with such a job."""
        paused = self._records(list(self._database.items(indexes.by_name(State.PAUSED))))
        unfinished = (*self.queue(), *paused, *self.running().jobs)
        return {job.parent: job.id for job in unfinished if job.parent and not job.run_bytes}

    def count(self, state: State, owner: str) -> int:
        return self._database.count(indexes.by_owner(state, owner))

    def counts(self) -> dict[State, int]:
        return {state: self._database.count(indexes.by_name(state)) for state in State}

    def usage(self, owners: Iterable[str]) -> dict[str, Usage]:
        return read_usage(self._database, owners)

    def history(self, job_id: str) -> list[Note]:
        return [Note.model_validate_json(item) for item in self._database.items(f"notes/{job_id}")]

    def events(self, job_id: str, after: int, until: int = LAST) -> list[Event]:
        found = self._database.scan(f"events/{job_id}", after, _PAGE)
        return [Event.model_validate_json(item) for sequence, item in found if sequence <= until]

    def lines(self, job_id: str, after: int) -> list[Line]:
        return [Line.model_validate_json(item) for _, item in self._database.scan(f"lines/{job_id}", after, _PAGE)]

    def change(self, job_id: str, rule: Rule, by: Change | None = None) -> Record:
        """A change that a user makes is noted in the audit log, and in the job's history."""

        def logged(job: Record, now: float, write: Write) -> Record:
            if (new := rule(job, now)) == job or not by:
                return new
            self.audit.add(write, by)
            return new.noted(f"{by.action.removesuffix(' job')} by {by.user}")

        job = self._change(job_id, logged)
        self._database.settle()
        return job

    def allocate(self, seen: Running, rules: Mapping[str, Rule]) -> list[Record]:
        """Starts, resizes and suspends jobs, all or none.

        It is `Fenced` if a job has started or been resized since `seen` and may have taken the room, or if a rule is.
        """
        while True:
            if self._database.cell("claims") != seen.claims:
                raise Fenced
            write = Write({"claims": seen.claims}, {"claims": str(int(seen.claims or 0) + 1)})
            now, jobs, cells = self.now(), [], [f"job/{job_id}" for job_id in rules]
            for cell, raw, rule in zip(cells, self._database.cells(cells), rules.values(), strict=True):
                if raw is None:
                    raise Fenced
                write.expected[cell], old = raw, Record.model_validate_json(raw)
                jobs.append(self._describe(write, old, rule(old, now), now))
            if self._database.write(write):
                self._database.settle()  # or a token could be given out twice
                return jobs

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
                job = job.but(summary=commit.summary, folder=commit.folder, run_bytes=commit.size)
            job = rule(job.but(progress=update.progress or job.progress), now)
            write.uses_reserve = job.lease is None or not (update.rows or update.lines)
            return job

        try:
            job = self._change(job_id, fenced)
        except NoSuchJob:
            raise Fenced from None
        if update.commit:
            self._database.settle()  # before the files of older commits are removed
        return job

    def delete(self, job_id: str, by: Change, check: Callable[[Record], None] = lambda job: None) -> None:
        """Its files, events and lines are noted as `trash`, so that this write is a small one. `check` may refuse."""
        while True:
            raw, job = self._read(job_id)
            check(job)
            if job.state in (State.QUEUED, State.RUNNING):
                raise WrongState(f"job {job.id} is {job.state}; `trouper jobs cancel` it first")
            cells = [
                *(f"{kind}/{job.id}" for kind in ("job", "text", "commit")),
                _request_cell(job.owner, job.request_id),
            ]
            write = Write({cells[0]: raw}, dict.fromkeys(cells), uses_reserve=True)
            indexes.move(write, indexes.places(job), set())
            write.removed.append((f"notes/{job.id}", FIRST, LAST))
            write.added.append(("trash", job.number, job.id))
            count_usage(self._database, write, job, None, self.now())
            self.audit.add(write, by)
            if self._database.write(write):
                return self._database.settle()

    def empty_trash(self, remove: Callable[[str], None]) -> bool:
        """Says whether there may be more."""
        for number, job_id in (trash := self._database.scan("trash", FIRST, _PAGE)):
            try:
                remove(job_id)
            finally:  # A full store gets its room back even while the run folders are out of reach.
                for name in (f"events/{job_id}", f"lines/{job_id}"):
                    while found := self._database.scan(name, FIRST, _DELETED_AT_ONCE):
                        self._database.write(Write(removed=[(name, FIRST, found[-1][0])], uses_reserve=True))
            self._database.write(Write(removed=[("trash", number, number)], uses_reserve=True))
        return len(trash) == _PAGE

    def _change(self, job_id: str, rule: Callable[[Record, float, Write], Record]) -> Record:
        while True:
            raw, old = self._read(job_id)
            now, write = self.now(), Write({f"job/{job_id}": raw}, uses_reserve=True)
            if (new := rule(old, now, write)) == old and not write.cells:
                return old
            new = self._describe(write, old, new, now)
            if self._database.write(write):
                return new

    def _read(self, job_id: str) -> tuple[str, Record]:
        if (raw := self._database.cell(f"job/{job_id}") if job_id.isalnum() else None) is None:
            self._database.require_intact()
            raise NoSuchJob(job_id)
        return raw, Record.model_validate_json(raw)

    def _records(self, ids: Sequence[str]) -> list[Record]:
        return [Record.model_validate_json(raw) for raw in self._database.cells([f"job/{i}" for i in ids]) if raw]

    def _describe(self, write: Write, old: Record | None, new: Record, now: float) -> Record:
        """Adds a job to the write, with its places in the indexes, its usage, and any new event or note."""
        if old is None or (old.state, old.reason) != (new.state, new.reason):
            new = _with_event(write, new, now, state=new.state, reason=new.reason)
        if old is None or new.notes != old.notes:
            note = Note(sequence=new.notes, time=now, text=new.last_note)
            write.added.append((f"notes/{new.id}", note.sequence, note.model_dump_json()))
            write.removed.append((f"notes/{new.id}", FIRST, note.sequence - KEPT_NOTES))
        indexes.move(write, indexes.places(old) if old else set(), indexes.places(new))
        count_usage(self._database, write, old, new, now)
        write.cells[f"job/{new.id}"] = new.model_dump_json()
        return new


def submission_of(job: Record) -> Change:
    details = f"{job.algorithm} on {job.env}, at priority {job.priority}"
    return Change(user=job.owner, action="submitted job", target=job.id, details=details)


def _with_event(write: Write, job: Record, now: float, **fields: Any) -> Record:
    event, name = Event(sequence=job.events + 1, time=now, **fields), f"events/{job.id}"
    write.added.append((name, event.sequence, event.model_dump_json()))
    if event.sequence > KEPT_EVENTS:
        write.removed.append((name, FIRST, event.sequence - KEPT_EVENTS))
    return job.but(events=event.sequence)


def _request_cell(owner: str, request_id: str) -> str:
    """Each user has request ids of their own. The admin's are where a store with no users has them."""
    return f"request/{hashed(request_id)}" + f"/{hashed(owner)}" * (owner != ADMIN)
