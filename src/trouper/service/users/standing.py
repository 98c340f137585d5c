"""What each user's jobs have now, for `trouper users list` and the metrics."""

from dataclasses import dataclass, field

from trouper.service.jobs.record import Record
from trouper.service.jobs.store import Store
from trouper.service.jobs.usage import Usage
from trouper.service.scheduling.allocations import Amount
from trouper.service.users.user import BUILT_IN_ADMIN, User


@dataclass
class Standing:
    user: User
    usage: Usage
    granted: Amount = field(default_factory=Amount)
    running: int = 0
    queued: int = 0
    longest_wait_seconds: float = 0  # of those


def standings(store: Store, running: list[Record]) -> list[Standing]:
    """Of every user, with those that have been removed."""
    queued, users, now = store.queue(), [BUILT_IN_ADMIN, *store.users.all()], store.now()
    usage = store.usage(user.name for user in users)
    found = {user.name: Standing(user, usage[user.name]) for user in users}
    for job in running:
        assert job.lease
        found[job.owner].running += 1
        found[job.owner].granted.add(job.lease.grant)
    for job in queued:
        own = found[job.owner]
        own.queued, own.longest_wait_seconds = own.queued + 1, max(own.longest_wait_seconds, now - job.queued)
    return list(found.values())
