"""Simulates a team's use of a cluster, through the server's own scheduling pass and store. Only the runners pretend.

A job's work is CPU-seconds, which it does on however many CPUs it has, after some seconds to start. It takes some to
save too. A user's fair share at each moment is the max-min one: equal shares, with what some can't use split among the
others.
"""

import argparse
import random
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from trouper.machine import collect_garbage_seldom
from trouper.service.jobs.grants import Demand
from trouper.service.jobs.record import Record, State
from trouper.service.jobs.scheduler import Explainer, carry_out, read_situation
from trouper.service.jobs.sqlite_backend import SqliteBackend
from trouper.service.jobs.store import Store
from trouper.service.scheduling.planner import Situation, plan
from trouper.service.scheduling.stock import Stock

STEP_SECONDS, SECONDS_TO_START = 30, 10
SIZES = {1: 10, 3: 30, 5: 20, 9: 20, 17: 12, 33: 6, 65: 2}  # CPUs, and how often a job has use for so many
MEDIAN_SECONDS, RIGID_SHARE, INEXACT_SHARE, URGENT_SHARE = 480, 0.15, 0.05, 0.02
LOAD = 1.1  # the work that arrives, over what the cluster can do


class SimulatedClock(SqliteBackend):
    seconds = 1e9

    def now(self) -> float:
        return self.seconds


@dataclass
class Outcome:
    finished: int = 0
    hours: float = 0
    use: float = 0  # CPU-seconds of work, over those that the jobs could have used
    shares: dict[str, float] = field(default_factory=dict)  # each user's CPU-seconds, over the fair ones
    longest_turn: float = 0  # seconds that a job waited while it was its owner's next
    longest_without: float = 0  # seconds that a user waited with nothing running
    longest_urgent_wait: float = 0
    most_granted: int = 0
    shrinks: int = 0
    suspensions: int = 0
    inexact_suspensions: int = 0
    longest_queue: int = 0
    pass_seconds: list[float] = field(default_factory=list)


def workload(seed: int, jobs: int, users: int, cpus: int) -> list[tuple[float, Record, float]]:
    """Gives each job with the time of its submission and its work, the last first.

    Users' numbers of jobs follow Zipf's law. Every third user, the heaviest among them, submits sweeps all at once.
    """
    draw, found = random.Random(seed), []
    for number, user in enumerate(draw.choices(range(users), [1 / (1 + rank) for rank in range(users)], k=jobs)):
        (size,) = draw.choices(list(SIZES), list(SIZES.values()))
        is_inexact, priority = draw.random() < INEXACT_SHARE, 10 * (draw.random() < URGENT_SHARE)
        spare = 0 if is_inexact or draw.random() < RIGID_SHARE else max(0, size - 2)
        job = Record(id=f"j{number}", owner=f"user{user}", priority=priority, inexact="its env" * is_inexact)
        moment = draw.randrange(4) / 4 if user % 3 == 0 and not priority else draw.random()
        work = size * MEDIAN_SECONDS * draw.lognormvariate(0, 0.8)
        found.append((moment, job.but(demand=Demand(cpus=size, spare_cpus=spare)), work))
    span = sum(work for _, _, work in found) / cpus / LOAD
    return sorted(((moment * span, job, work) for moment, job, work in found), key=lambda own: -own[0])


def fair_shares(wanted: Counter[str], cpus: float) -> dict[str, float]:
    shares = {}
    for place, user in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[user] = min(wanted[user], cpus / (len(wanted) - place))
        cpus -= shares[user]
    return shares


class Simulation:
    def __init__(self, backend: SimulatedClock, seed: int, jobs: int, users: int, cpus: int) -> None:
        self._clock, self._store, self._stock = backend, Store(backend), Stock("the cluster", cpus)
        self._coming, self._start = workload(seed, jobs, users, cpus), backend.seconds
        self._work = {job.id: work for _, job, work in self._coming}
        self._done, self._possible = 0.0, 0.0
        self._given, self._fair = defaultdict[str, float](float), defaultdict[str, float](float)
        self._next_since: dict[str, tuple[str, float]] = {}  # by user
        self._without_since: dict[str, float] = {}
        self.outcome = Outcome()

    def run(self) -> Outcome:
        store, outcome, end = self._store, self.outcome, self._start + 3 * self._coming[0][0]
        explainer = Explainer(store)
        while self._work and self._clock.seconds < end:
            while self._coming and self._start + self._coming[-1][0] <= self._clock.seconds:
                store.add(self._coming.pop()[1], "", 10**6)
            started = time.perf_counter()
            running = store.running()
            found = plan(situation := read_situation(store, self._stock, running))
            carry_out(store, found, running, "server", 10**9)
            explainer.explain(situation, found.reasons)
            outcome.pass_seconds.append(time.perf_counter() - started)
            situation = read_situation(store, self._stock, store.running())
            self._measure(situation)
            self._clock.seconds += STEP_SECONDS
            for job in situation.running:
                self._advance(job, situation.now)
        outcome.hours, outcome.use = (self._clock.seconds - self._start) / 3600, self._done / self._possible
        outcome.shares = {user: self._given[user] / fair for user, fair in self._fair.items()}
        return outcome

    def _advance(self, job: Record, now: float) -> None:
        assert job.lease
        if job.stopping_as:
            self.outcome.inexact_suspensions += bool(job.inexact)
            self._store.change(job.id, Record.stopped)
            return
        seconds = STEP_SECONDS - SECONDS_TO_START * (job.lease.started == now)
        work = min(self._work[job.id], seconds * job.lease.grant.cpus)
        self._done, self._work[job.id] = self._done + work, self._work[job.id] - work
        if not self._work[job.id]:
            del self._work[job.id]
            self._store.change(job.id, partial(Record.finished, state=State.SUCCEEDED))
            self.outcome.finished += 1
            self.outcome.shrinks += job.shrinks
            self.outcome.suspensions += job.suspensions
        elif job.lease.shrink_by:
            self._store.change(job.id, partial(Record.measured, footprint=None))

    def _measure(self, situation: Situation) -> None:
        now, outcome, wanted, held = situation.now, self.outcome, Counter[str](), Counter[str]()
        firsts: dict[str, str] = {}
        for job in (*situation.queued, *situation.running):
            wanted[job.owner] += job.demand.cpus
            if job.lease:
                held[job.owner] += 0 if job.stopping_as else job.lease.grant.cpus
                continue
            firsts.setdefault(job.owner, job.id)
            if job.priority:
                outcome.longest_urgent_wait = max(outcome.longest_urgent_wait, now - job.queued + STEP_SECONDS)
        self._possible += STEP_SECONDS * min(self._stock.cpus, wanted.total())
        for user, share in fair_shares(wanted, self._stock.cpus).items():
            self._fair[user] += share
            self._given[user] += held[user]
        since = {user: own[1] for user, own in self._next_since.items() if own[0] == firsts.get(user)}
        self._next_since = {user: (job_id, since.get(user, now)) for user, job_id in firsts.items()}
        self._without_since = {user: self._without_since.get(user, now) for user in firsts if not held[user]}
        waits = [now + STEP_SECONDS - start for _, start in self._next_since.values()]
        outcome.longest_turn = max([outcome.longest_turn, *waits])
        waits = [now + STEP_SECONDS - start for start in self._without_since.values()]
        outcome.longest_without = max([outcome.longest_without, *waits])
        outcome.most_granted = max(outcome.most_granted, held.total())
        outcome.longest_queue = max(outcome.longest_queue, len(situation.queued))


def simulate(folder: Path, seed: int = 0, jobs: int = 10_000, users: int = 20, cpus: int = 1000) -> Outcome:
    with closing(SimulatedClock(folder / "jobs.sqlite")) as backend:
        return Simulation(backend, seed, jobs, users, cpus).run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=10_000)
    options = parser.parse_args()
    collect_garbage_seldom()  # as a server does
    with tempfile.TemporaryDirectory() as folder:
        found = simulate(Path(folder), options.seed, options.jobs)
    median, slow, slowest = 1e3 * np.percentile(found.pass_seconds, [50, 99, 100])
    print(f"{found.finished:,} jobs finished in {found.hours:.1f} h, with up to {found.longest_queue:,} queued")
    print(f"use: {found.use:.1%}")
    print(f"shares, over fair ones: {min(found.shares.values()):.3f} to {max(found.shares.values()):.3f}")
    print(f"longest wait of a user's next job: {found.longest_turn / 60:.1f} min")
    print(f"longest wait of a user with nothing running: {found.longest_without / 60:.1f} min")
    print(f"longest wait of an urgent job: {found.longest_urgent_wait:.0f} s")
    print(
        f"shrinks: {found.shrinks:,}; suspensions: {found.suspensions:,}, {found.inexact_suspensions} of them inexact"
    )
    print(f"a pass, in ms: {median:.0f} at the median, {slow:.0f} at the 99th percentile, {slowest:.0f} at most")


if __name__ == "__main__":
    main()
