"""Which running jobs give way to a job, and how. The steps that cost least come first.

1. Jobs of a lower priority shrink.
2. Those of them that can resume exactly are suspended.
3. At equal priority, users who have more than their share shrink their jobs.
4. If the job still can't start, jobs that started ahead of it give way, and then jobs of those users are suspended.
5. Last, jobs of a lower priority that can't resume exactly are suspended.

Whatever the job turns out not to need is given back.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from trouper.service.jobs.grants import Grant
from trouper.service.jobs.record import SECONDS_TO_SHRINK, Record
from trouper.service.scheduling.allocations import Allocations
from trouper.service.scheduling.claims import Claim, Room, priority_of
from trouper.service.users.user import Quota

LEAST_RUN_SECONDS = 60  # before a job is suspended for a fair share, so that each attempt gets somewhere
TURN_SECONDS = 3600  # that a user with nothing waits, and that a job runs, before the two change places
_TOLERANCE = 1.1  # A user with less than this times another's share gives nothing up to that user.
PATIENT_SECONDS = 120  # in place of SECONDS_TO_SHRINK, where nothing is urgent


@dataclass(frozen=True)
class Cause:
    """Why a job gives way."""

    why: str
    seconds_to_shrink: float


class Preemption:
    def __init__(
        self, allocations: Allocations, running: Iterable[Record], quotas: Mapping[str, Quota], now: float
    ) -> None:
        self._allocations, self._now = allocations, now
        self.causes: dict[str, Cause] = {}  # by job
        self._taken: dict[str, tuple[Record, Grant, Cause]] = {}  # for the claim at hand, with the grants before
        own = [job for job in running if job.id in allocations.grants]
        # Of a priority, the jobs of the users who have most go first, and of those the last to have started.
        own.sort(key=lambda job: (-allocations.share(allocations.by_owner[job.owner]), self._age(job), -job.number))
        self._by_priority: dict[int, list[Record]] = {}
        for job in sorted(own, key=lambda job: priority_of(job, quotas[job.owner])):
            self._by_priority.setdefault(priority_of(job, quotas[job.owner]), []).append(job)

    def serve(self, claim: Claim) -> bool:
        """Gives a job what it can have, and says whether that starts it or adds to it. If not, nothing has changed."""
        allocations, job, self._taken = self._allocations, claim.job, {}
        mark, held = allocations.mark(), allocations.cpus_of(job)
        self._make_room(claim)
        cpus = claim.cpus_available()
        if job.lease and (cpus > held or self._taken):
            allocations.resize(job, max(cpus, held))
        elif not job.lease and claim.can_start():
            allocations.set(job, claim.grant(cpus))
        else:
            allocations.undo(mark)
            return False
        self._give_back(claim)
        return True

    def enforce(self, owner: str, quota: Quota) -> None:
        """Brings a user's jobs within a quota that has been lowered."""
        owned, allocations = self._allocations.by_owner[owner], self._allocations
        cpus = owned.cpus if quota.cpus is None else quota.cpus
        gpus = owned.gpus if quota.gpus is None else quota.gpus
        if owned.cpus <= cpus and owned.gpus <= gpus:
            return
        jobs = [job for jobs in self._by_priority.values() for job in jobs if job.owner == owner]
        cause, self._taken = Cause("to keep within its owner's quota", PATIENT_SECONDS), {}
        self._shrink(jobs, lambda: Room(cpus - owned.cpus, True), 0, cause)
        for job in sorted(jobs, key=lambda job: bool(job.inexact)):
            if (grant := allocations.grants.get(job.id)) and (owned.cpus > cpus or (owned.gpus > gpus and grant.gpus)):
                self._take(job, None, cause)
        self.causes |= dict.fromkeys(self._taken, cause)

    def _make_room(self, claim: Claim) -> None:
        job = claim.job
        if claim.in_pool().fits(claim.most) and claim.in_quota().fits(claim.most):
            return
        lower = [other for priority, jobs in self._by_priority.items() if priority < claim.priority for other in jobs]
        own = [other for other in lower if other.owner == job.owner]
        urgency = Cause(f"for job {job.id} of {job.owner}, which has priority {claim.priority}", SECONDS_TO_SHRINK)
        self._shrink(own, claim.in_quota, claim.most, urgency)
        if not job.lease:
            self._suspend(_exact(own), claim.in_quota, claim.most, urgency)
            self._suspend(_at_risk(own, job), claim.in_quota, claim.least, urgency)
        if not claim.in_quota().fits(claim.least):
            return
        most = min(claim.most, claim.in_quota().cpus)
        self._shrink(lower, claim.in_pool, most, urgency)
        # A running job suspends none so as to grow, but only to keep what it has in a pool that has lost CPUs.
        self._suspend(_exact(lower), claim.in_pool, self._allocations.cpus_of(job) or most, urgency)
        equals = self._by_priority.get(claim.priority, [])
        fairness = Cause(f"to give {job.owner} a fair share, for job {job.id}", PATIENT_SECONDS)
        self._shrink_fairly(claim, equals, most, fairness)
        if not job.lease and not claim.in_pool().fits(claim.least):
            passers = [other for other in equals if other.lease and job.id in other.lease.grant.passed]
            seniority = Cause(f"for job {job.id} of {job.owner}, which it had started ahead of", SECONDS_TO_SHRINK)
            self._shrink(passers, claim.in_pool, claim.least, seniority)
            self._suspend(_exact(passers), claim.in_pool, claim.least, seniority)
            self._suspend_fairly(claim, _exact(equals), fairness)
        self._suspend(_at_risk(lower, job), claim.in_pool, claim.least, urgency)

    def _shrink(self, jobs: Iterable[Record], room: Callable[[], Room], cpus: int, cause: Cause) -> None:
        for job in jobs:
            if (lacking := cpus - room().cpus) <= 0:
                return
            if spare := self._spare_cpus(job):
                self._take(job, self._allocations.cpus_of(job) - min(spare, lacking), cause)

    def _suspend(self, jobs: Iterable[Record], room: Callable[[], Room], cpus: int, cause: Cause) -> None:
        for job in jobs:
            if room().fits(cpus):
                return
            if job.id in self._allocations.grants:
                self._take(job, None, cause)

    def _shrink_fairly(self, claim: Claim, jobs: Iterable[Record], cpus: int, cause: Cause) -> None:
        """Takes a CPU at a time from the user who has most, while that user would still have as many."""
        allocations, room = self._allocations, claim.in_pool().cpus
        others = allocations.by_owner[claim.job.owner].cpus - allocations.cpus_of(claim.job)  # of the same user's jobs

        def can_give(owner: str) -> bool:
            theirs, ours = allocations.by_owner[owner].cpus, others + max(0, room) + 1
            return theirs > _TOLERANCE * ours and owner != claim.job.owner

        givers = {owner: list[Record]() for owner in allocations.by_owner if room < cpus and can_give(owner)}
        for job in jobs if givers else ():
            if job.owner in givers and self._spare_cpus(job):
                givers[job.owner].append(job)
        while room < cpus and (owners := [owner for owner, own in givers.items() if own and can_give(owner)]):
            own = givers[max(owners, key=lambda owner: allocations.by_owner[owner].cpus)]
            self._take(own[0], allocations.cpus_of(own[0]) - 1, cause)
            room += 1
            if not self._spare_cpus(own[0]):
                own.pop(0)

    def _suspend_fairly(self, claim: Claim, jobs: Iterable[Record], cause: Cause) -> None:
        """A user keeps as large a share as the other gets, unless that one has had nothing for a whole turn."""
        allocations, owner, ours = self._allocations, claim.job.owner, claim.owners_share_once_started()
        is_turn = not allocations.by_owner[owner].cpus and self._now - claim.job.queued >= TURN_SECONDS
        richer = {
            name for name, amount in allocations.by_owner.items() if allocations.share(amount) > _TOLERANCE * ours
        }
        for job in jobs if richer or is_turn else ():
            if job.owner == owner or job.id not in allocations.grants:
                continue
            is_over = is_turn and self._age(job) >= TURN_SECONDS
            if not (is_over or (job.owner in richer and self._age(job) >= LEAST_RUN_SECONDS)):
                continue
            if claim.in_pool().fits(claim.least):
                return
            mark = allocations.mark()
            allocations.set(job, None)
            is_fair = is_over or allocations.share(allocations.by_owner[job.owner]) >= ours
            allocations.undo(mark)
            if is_fair:
                self._take(job, None, cause)

    def _give_back(self, claim: Claim) -> None:
        """Jobs that were to be suspended come first, and among them those that were chosen last."""
        allocations = self._allocations

        def spare_cpus(job: Record) -> int:
            room = (
                min(claim.in_pool().cpus, claim.in_quota().cpus)
                if job.owner == claim.job.owner
                else claim.in_pool().cpus
            )
            return room - allocations.cpus_of(claim.job)

        taken = list(reversed(self._taken.values()))
        for job, before, _ in taken:
            least = min(job.cpu_range[0], before.cpus)
            if job.id not in allocations.grants and spare_cpus(job) >= least:
                mark = allocations.mark()
                allocations.set(job, before.but(cpus=least))
                if allocations.overbooks_devices(before) or (before.gpus and claim.exceeds_gpu_quota()):
                    allocations.undo(mark)
        for job, before, cause in taken:
            if job.id in allocations.grants and spare_cpus(job) > 0:
                allocations.resize(job, min(before.cpus, allocations.cpus_of(job) + spare_cpus(job)))
            if allocations.cpus_of(job) < before.cpus:
                self.causes[job.id] = cause

    def _take(self, job: Record, cpus: int | None, cause: Cause) -> None:
        """Leaves a job this many CPUs. With None, it is suspended."""
        grant = self._allocations.grants[job.id]
        _, before, _ = self._taken.pop(job.id, (job, grant, cause))
        self._taken[job.id] = job, before, cause
        self._allocations.set(job, None if cpus is None else grant.but(cpus=cpus))

    def _spare_cpus(self, job: Record) -> int:
        return max(0, self._allocations.cpus_of(job) - job.cpu_range[0])

    def _age(self, job: Record) -> float:
        assert job.lease
        return self._now - job.lease.started


def _exact(jobs: Iterable[Record]) -> Iterable[Record]:
    return (job for job in jobs if not job.inexact)


def _at_risk(jobs: Iterable[Record], claimant: Record) -> Iterable[Record]:
    """Gives the jobs that `claimant` may suspend even if they can't resume exactly.

    If it was itself suspended, those are only the ones that have started since. It was chosen in place of the others.
    """
    spared_until = claimant.queued if claimant.stopping_because else -math.inf
    return (job for job in jobs if job.lease and job.lease.started > spared_until)
