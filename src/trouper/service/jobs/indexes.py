"""The store's ordered lists of jobs, and where each job stands in them."""

from trouper.service.jobs.backend import Write
from trouper.service.jobs.database import hashed
from trouper.service.jobs.record import Record, State

QUEUE, ENDED = "queue", "ended"
_PRIORITY_STRIDE = 2**40  # more than there will be jobs
_SECOND_STRIDE = 2**20  # Jobs that end in the same second are told apart by their numbers.

Place = tuple[str, int, str]
"""A list, a position in it, and the item there."""


def by_name(state: State | None, name: str = "") -> str:
    return f"jobs/{state or 'any'}/{name and hashed(name)}"


def by_owner(state: State | None, owner: str) -> str:
    return f"owned/{state or 'any'}/{hashed(owner.lower())}"


def ending_position(seconds: float) -> int:
    return int(seconds) * _SECOND_STRIDE


def places(job: Record) -> set[Place]:
    lists = {by_name(state, name) for state in (None, job.state) for name in ("", job.name)}
    lists |= {by_owner(state, job.owner) for state in (None, job.state)}
    found = {(name, -job.number, job.id) for name in lists}
    if job.state == State.QUEUED:  # Its item changes with it, so that a server need read only the jobs that have.
        found.add((QUEUE, job.number - job.priority * _PRIORITY_STRIDE, f"{job.id} {job.events}"))
    if job.ended is not None:
        found.add((ENDED, ending_position(job.ended) + job.number % _SECOND_STRIDE, job.id))
    return found


def move(write: Write, before: set[Place], after: set[Place]) -> None:
    write.removed += [(name, position, position) for name, position, _ in before - after]
    write.added += after - before
