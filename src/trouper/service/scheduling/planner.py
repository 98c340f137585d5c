"""One scheduling pass. Jobs are served by priority, then by their owners' shares of the pool, and then by age."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from trouper.service.jobs.grants import Grant
from trouper.service.jobs.record import ITS_TURN, Record, State
from trouper.service.jobs.store import Rule
from trouper.service.jobs.usage import Usage
from trouper.service.scheduling.allocations import Allocations
from trouper.service.scheduling.claims import Claim, priority_of
from trouper.service.scheduling.preemption import PATIENT_SECONDS, Cause, Preemption
from trouper.service.scheduling.stock import Stock
from trouper.service.users.user import Quota

_EXPLAINED = 20  # Of a user's waiting jobs, this many have their reasons kept up.
_TRIES = 3  # Once so many of a user's jobs of one priority have found no room, the later ones take only what is free.
_MOST_STARTS = 100  # in one pass


@dataclass(frozen=True)
class Situation:
    now: float
    stock: Stock
    running: Sequence[Record]
    queued: Sequence[Record]  # by priority, and then by age
    quotas: Mapping[str, Quota]  # of the owners of all of those, like the next
    usage: Mapping[str, Usage]

    def obstacle(self, job: Record) -> str:
        """Why a job's quota keeps it from running, however much room there is."""
        quota = self.quotas[job.owner]
        return quota.excess_of(job.demand, self.stock) or quota.storage_problem(self.usage[job.owner].stored_bytes)


@dataclass
class Schedule:
    """What a pass has decided, by job."""

    starts: dict[str, Grant] = field(default_factory=dict)
    changes: dict[str, Rule] = field(default_factory=dict)  # which resize, suspend or end other jobs
    reasons: dict[str, str] = field(default_factory=dict)  # for waiting, where they have changed


def plan(situation: Situation) -> Schedule:
    return _Pass(situation).run()


class _Pass:
    def __init__(self, situation: Situation) -> None:
        self._situation, self._stock, self._schedule = situation, situation.stock, Schedule()
        self._allocations = Allocations(situation.stock, situation.running)
        self._running = [job for job in situation.running if job.id in self._allocations.grants]
        # The first jobs that wait for room in the pool: for CPUs alone (True), and for GPUs or memory (False).
        self._heads: dict[bool, Claim] = {}
        self._owners_heads = defaultdict[str, dict[bool, Claim]](dict)  # the same among each user's jobs
        self._over_quota: dict[str, Claim] = {}  # the first of each user's jobs that waits for room in the quota
        self._explained, self._failures = Counter[str](), Counter[tuple[str, int]]()

    def run(self) -> Schedule:
        situation = self._situation
        if self._stock.problem or not self._stock.cpus:
            for job in situation.queued[:_EXPLAINED]:
                self._explain(job, self._stock.lack(job.demand))
            return self._schedule
        self._review_running_jobs()
        self._preemption = Preemption(self._allocations, self._running, situation.quotas, situation.now)
        for owner, quota in situation.quotas.items():
            self._preemption.enforce(owner, quota)
        for job in self._in_order():
            (self._grow if job.lease else self._start)(job)
        self._requeue_jobs_without_room()
        for job in self._running:
            if job.id not in self._schedule.changes and (rule := self._change_of(job)):
                self._schedule.changes[job.id] = rule
        return self._schedule

    def _review_running_jobs(self) -> None:
        """Stops those that may not go on, and gives each other one no more and no fewer CPUs than it can use."""
        situation, allocations = self._situation, self._allocations
        for job in self._running:
            assert job.lease
            quota, lease, (least, most) = situation.quotas[job.owner], job.lease, job.cpu_range
            cpus = min(max(lease.grant.cpus, least), most, self._stock.cpus)
            is_late = lease.shrink_by is not None and situation.now > lease.shrink_by and cpus == lease.grant.cpus
            if why := quota.time_problem(job, situation.now):
                self._stop(job, partial(Record.timed_out, why=why))
            elif quota.storage_problem(situation.usage[job.owner].stored_bytes):
                self._stop(job, partial(Record.suspended, token=lease.token, why="for lack of storage"))
            elif is_late and not job.inexact:
                self._stop(job, partial(Record.suspended, token=lease.token, why="because it did not shrink in time"))
            elif cpus != lease.grant.cpus:
                allocations.resize(job, cpus)

    def _stop(self, job: Record, rule: Rule) -> None:
        self._allocations.set(job, None)
        self._schedule.changes[job.id] = rule

    def _in_order(self) -> Iterator[Record]:
        """The order follows the shares as they change. Of each user's jobs, the running ones come first."""
        situation, allocations, lines = self._situation, self._allocations, defaultdict[str, list[Record]](list)
        saving = [job for job in situation.running if job.stopping_as == State.QUEUED]
        for job in (*sorted([*self._running, *saving], key=lambda job: job.number), *situation.queued):
            lines[job.owner].append(job)
        for owner, line in lines.items():
            line.sort(key=partial(priority_of, quota=situation.quotas[owner]), reverse=True)
            line.reverse()
        recent = {owner: situation.usage[owner].recent_cpu_seconds(situation.now) for owner in lines}

        def rank(owner: str) -> tuple[int, float, float, int, str]:
            job, share = lines[owner][-1], allocations.share(allocations.by_owner[owner])
            return -priority_of(job, situation.quotas[owner]), share, recent[owner], job.number, owner

        heapq.heapify(heap := [rank(owner) for owner in lines])
        while heap and len(self._schedule.starts) < _MOST_STARTS:
            line = lines[owner := heapq.heappop(heap)[-1]]
            yield (job := line.pop())
            if self._is_hopeless(job):
                priority = priority_of(job, quota := situation.quotas[owner])
                while line and priority_of(line[-1], quota) == priority:
                    line.pop()
            if line:
                heapq.heappush(heap, rank(owner))

    def _is_hopeless(self, job: Record) -> bool:
        """Whether the pass can do nothing for its owner's later jobs of the same priority."""
        blocked, priority = self._over_quota.get(job.owner), priority_of(job, self._situation.quotas[job.owner])
        is_full = self._allocations.free_cpus <= 0 and self._failures[job.owner, priority] >= _TRIES
        return self._explained[job.owner] >= _EXPLAINED and (
            is_full or bool(blocked and blocked.in_quota().has_devices)
        )

    def _grow(self, job: Record) -> None:
        situation, allocations, held = self._situation, self._allocations, self._allocations.cpus_of(job)
        quota, head = situation.quotas[job.owner], self._heads.get(True)
        if not held:  # It is being suspended, and has its place in the queue already.
            if not (situation.obstacle(job) or quota.time_problem(job, situation.now)):
                self._keep_place(Claim(job.but(lease=None), quota, allocations))
        elif held < job.cpu_range[1] or allocations.free_cpus < 0:
            # A job of the same priority could not take back what this one grew by.
            reserved = head.least if head and head.priority == priority_of(job, quota) else 0
            self._preemption.serve(Claim(job, quota, allocations, reserved))

    def _start(self, job: Record) -> None:
        situation, allocations, quota = self._situation, self._allocations, self._situation.quotas[job.owner]
        if why := quota.time_problem(job, situation.now):
            self._schedule.changes[job.id] = partial(Record.timed_out, why=why)
            return
        if job.not_before > situation.now:
            return
        if why := self._stock.lack(job.demand) or situation.obstacle(job):
            self._explain(job, why)
            return
        claim = Claim(job, quota, allocations)
        may_try = self._failures[job.owner, claim.priority] < _TRIES or claim.can_start()
        if not (may_try and self._may_pass(claim)):
            self._explain(job, ITS_TURN)
        elif not self._preemption.serve(claim):
            self._wait(claim)
        elif awaited := allocations.awaited_by(grant := allocations.grants[job.id]):
            self._explain(job, f"it waits for job {', '.join(awaited)} to save, and to free GPUs or memory")
        else:
            ahead = (*self._heads.values(), *self._owners_heads[job.owner].values())
            passed = tuple(dict.fromkeys(head.job.id for head in ahead))
            self._schedule.starts[job.id] = self._settled(grant.but(passed=passed))

    def _may_pass(self, claim: Claim) -> bool:
        """A job may pass one that waits if it can give way later at no cost, or takes nothing that the other needs."""
        blocked, allocations = self._over_quota.get(claim.job.owner), self._allocations
        if blocked and (blocked.in_quota().has_devices or claim.gpus):
            return False
        cpus, memory = allocations.free_cpus - claim.most, allocations.free_memory - claim.memory
        return not claim.job.inexact or all(
            cpus >= head.least and (not head.memory or memory >= head.memory) and not (claim.gpus and head.gpus)
            for head in self._heads.values()
        )

    def _wait(self, claim: Claim) -> None:
        self._explain(claim.job, claim.why_waiting() if self._keep_place(claim) else ITS_TURN)
        self._failures[claim.job.owner, claim.priority] += 1

    def _keep_place(self, claim: Claim) -> bool:
        """Keeps later jobs from delaying it. It gives False if an earlier job of its owner's waits for the same."""
        owner, needs_only_cpus = claim.job.owner, claim.in_pool().has_devices
        if not claim.in_quota().fits(claim.least):
            self._over_quota.setdefault(owner, claim)
            return True
        self._heads.setdefault(needs_only_cpus, claim)
        return self._owners_heads[owner].setdefault(needs_only_cpus, claim) is claim

    def _explain(self, job: Record, reason: str) -> None:
        self._explained[job.owner] += 1
        if self._explained[job.owner] <= _EXPLAINED and job.waiting(reason) is not job:
            self._schedule.reasons[job.id] = reason

    def _requeue_jobs_without_room(self) -> None:
        """A job may have been given CPUs that another then could not give up. Its workers would wait for ever."""
        for job in sorted(self._running, key=lambda job: -job.number) if self._allocations.free_cpus < 0 else ():
            assert job.lease
            is_starting = job.lease.footprint and not job.lease.footprint.is_training
            if is_starting and self._allocations.free_cpus < 0 and job.id in self._allocations.grants:
                why = f"because {self._stock.name} no longer had the CPUs that it was to start on"
                self._stop(job, partial(Record.suspended, token=job.lease.token, why=why))

    def _change_of(self, job: Record) -> Rule | None:
        assert job.lease
        grant, cause = self._allocations.grants.get(job.id), self._preemption.causes.get(job.id)
        if not grant:
            assert cause
            return partial(Record.suspended, token=job.lease.token, why=cause.why)
        if (grant := self._settled(grant)) == job.lease.grant:
            return None
        cause = cause if cause and grant.cpus < job.lease.grant.cpus else Cause("", PATIENT_SECONDS)
        return partial(
            Record.resized, token=job.lease.token, grant=grant, why=cause.why, seconds=cause.seconds_to_shrink
        )

    def _settled(self, grant: Grant) -> Grant:
        is_whole_pool = grant.cpus >= self._stock.cpus
        return grant if grant.is_whole_pool == is_whole_pool else grant.but(is_whole_pool=is_whole_pool)
