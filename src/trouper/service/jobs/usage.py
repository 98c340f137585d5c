"""What each user's jobs have used. It changes in the same writes as they do."""

from collections.abc import Iterable
from typing import Self

from trouper.service.jobs.backend import Write
from trouper.service.jobs.data import Data
from trouper.service.jobs.database import Database, hashed
from trouper.service.jobs.record import Record

_HALF_LIFE_SECONDS = 3600


class Usage(Data):
    stored_bytes: int = 0
    cpu_seconds: float = 0  # as of `time`, with older ones counting for less
    time: float = 0
    starts: int = 0
    waited_seconds: float = 0  # in the queue, before those starts
    shrinks: int = 0
    suspensions: int = 0

    def recent_cpu_seconds(self, now: float) -> float:
        return float(self.cpu_seconds * 0.5 ** (max(0, now - self.time) / _HALF_LIFE_SECONDS))

    def after(self, old: Record | None, new: Record | None, now: float) -> Self:
        """Counts a change of one of the user's jobs. None is a job that is not in the store."""
        usage = self.but(stored_bytes=self.stored_bytes + _bytes(new) - _bytes(old))
        if not (old and new):
            return usage
        if old.lease and not (new.lease and new.lease.resized == old.lease.resized):
            used = old.lease.grant.cpus * max(0, now - old.lease.resized)
            usage = usage.but(cpu_seconds=self.recent_cpu_seconds(now) + used, time=now)
        if new.attempts > old.attempts:
            usage = usage.but(starts=self.starts + 1, waited_seconds=self.waited_seconds + max(0, now - old.queued))
        return usage.but(
            shrinks=self.shrinks + new.shrinks - old.shrinks,
            suspensions=self.suspensions + new.suspensions - old.suspensions,
        )


def read_usage(database: Database, owners: Iterable[str]) -> dict[str, Usage]:
    names = list(owners)
    found = database.cells([_cell(name) for name in names])
    return {name: Usage.model_validate_json(raw or "{}") for name, raw in zip(names, found, strict=True)}


def count_usage(database: Database, write: Write, old: Record | None, new: Record | None, now: float) -> None:
    """Adds what a change of a job does to its owner's usage to the write."""
    job = new or old
    assert job
    if Usage().after(old, new, now) == Usage():
        return
    if (cell := _cell(job.owner)) not in write.expected:
        write.expected[cell] = write.cells[cell] = database.cell(cell)
    write.cells[cell] = Usage.model_validate_json(write.cells[cell] or "{}").after(old, new, now).model_dump_json()


def _bytes(job: Record | None) -> int:
    return job.code_bytes + job.run_bytes if job else 0


def _cell(owner: str) -> str:
    return f"usage/{hashed(owner)}"
