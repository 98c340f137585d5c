"""Several learners as threads, for a job that runs in one process. They give the bits that processes would."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trouper.arrays import State
from trouper.devices.team import sum_in_order
from trouper.experience import Report
from trouper.learner.learner import Learner
from trouper.learner.multi_agent import MultiAgentLearner
from trouper.learner.plan import LearnerPlan
from trouper.randomness import keeping_global_generators
from trouper.weights import Weights


class LocalLearners:
    """A group of learners in one process. It learns as one, and its first member answers any other call.

    The members take turns, from one sum to the next, because each needs the global generators to itself.
    """

    def __init__(self, plan: LearnerPlan) -> None:
        kind = MultiAgentLearner if plan.setup.agent_spec else Learner
        self.members = [kind(replace(plan, rank=rank)) for rank in range(plan.learners)]
        self._barrier, self._turn = threading.Barrier(plan.learners), threading.Lock()
        table = [torch.empty(0)] * plan.learners
        for rank, member in enumerate(self.members):
            member.use(_ThreadLink(rank, table, self._barrier, self._turn))
        self._threads = ThreadPoolExecutor(plan.learners, initializer=torch.set_num_threads, initargs=(1,))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.members[0], name)

    def learn(self, *args: Any) -> tuple[Report, Weights]:
        def run(member: Any) -> Any:
            try:
                with self._turn:
                    return member.learn(*args)
            except BaseException:
                self._barrier.abort()
                raise

        with keeping_global_generators():
            rounds = [self._threads.submit(run, member) for member in self.members]
            # The one that failed first explains the others.
            rounds.sort(key=lambda done: _is_abandoned(done.exception()))
        reports, weights = zip(*(done.result() for done in rounds), strict=True)
        return Report.combined(reports), weights[0]

    def load(self, state: State, weights: Weights) -> list[str]:
        reasons = [member.load(state, weights) for member in self.members]
        return reasons[0]

    def warm_start(self, weights: Weights, algorithm: State | None) -> None:
        for member in self.members:
            member.warm_start(weights, algorithm)

    def close(self) -> None:
        self._barrier.abort()
        self._threads.shutdown()


class _ThreadLink:
    def __init__(self, rank: int, table: list[Tensor], barrier: threading.Barrier, turn: threading.Lock) -> None:
        self._rank, self._table, self._barrier, self._turn = rank, table, barrier, turn

    def sum(self, tensor: Tensor) -> Tensor:
        self._table[self._rank] = tensor
        with keeping_global_generators():
            self._turn.release()
            try:
                self._barrier.wait()
                total = sum_in_order(self._table)
                self._barrier.wait()
            finally:
                self._turn.acquire()
        return total


def _is_abandoned(error: BaseException | None) -> bool:
    return isinstance(error and (error.__cause__ or error), threading.BrokenBarrierError)
