"""Several learners as threads, for a job that runs in one process. They give the bits that processes would."""

import pkgutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from trouper.arrays import State
from trouper.devices.team import Threads
from trouper.experience import Report
from trouper.weights import Weights
from trouper.workers.setup import LearnerPlan


class LocalLearners:
    """A group of learners in one process. It learns as one, and its first member answers any other call."""

    def __init__(self, target: str, plan: LearnerPlan) -> None:
        self.members = [pkgutil.resolve_name(target)(replace(plan, rank=rank)) for rank in range(plan.learners)]
        self._barrier, table = threading.Barrier(plan.learners), [torch.empty(0)] * plan.learners
        for rank, member in enumerate(self.members):
            member.use(Threads(rank, table, self._barrier))
        self._threads = ThreadPoolExecutor(plan.learners)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.members[0], name)

    def learn(self, *args: Any) -> tuple[Report, Weights]:
        def run(member: Any) -> Any:
            try:
                return member.learn(*args)
            except BaseException:
                self._barrier.abort()
                raise

        rounds = [self._threads.submit(run, member) for member in self.members]
        # The one that failed first explains the others.
        rounds.sort(key=lambda done: isinstance(done.exception(), threading.BrokenBarrierError))
        reports, weights = zip(*(done.result() for done in rounds), strict=True)
        return Report.of_team(reports), weights[0]

    def load(self, state: State, weights: Weights) -> None:
        for member in self.members:
            member.load(state, weights)

    def warm_start(self, weights: Weights, algorithm: State | None) -> None:
        for member in self.members:
            member.warm_start(weights, algorithm)

    def close(self) -> None:
        self._barrier.abort()
        self._threads.shutdown()
