"""A run's learners, which the runner drives as one."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from trouper.experience import Elsewhere, Fragment, Kept, Play, Report, overlapping, share_out
from trouper.learner.worker import LearnerWorker, SingleAgentWorker, new_learner, new_local_learners
from trouper.runtime.base import Future, Runtime, Worker
from trouper.training.plan import Plan
from trouper.weights import Weights

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

Collected = Future[Fragment | Play | Kept]
Fragments = Sequence[tuple[int, Collected]]  # each with its env shard


class Learners:
    def __init__(self, plan: Plan, runtime: Runtime, cpus: float, gpus: float) -> None:
        self._plan, self._runtime, count = plan.learner, runtime, plan.job.resources.learners
        if count > 1 and plan.job.resources.actors == 0:
            self.workers = [runtime.start("the learners", partial(new_local_learners, self._plan), cpus=cpus)]
        else:
            names = [f"learner {rank}" for rank in range(count)] if count > 1 else ["the learner"]
            self.workers = [
                runtime.start(name, partial(new_learner, replace(self._plan, rank=rank)), cpus=cpus, gpus=gpus)
                for rank, name in enumerate(names)
            ]
        self.first = self.workers[0]  # They all hold the same weights and state.
        self._drifted = False

    def connect(self) -> None:
        """Once they are all ready."""
        if len(self.workers) > 1:
            processes = [self._runtime.get(worker.ready) for worker in self.workers]
            places = self._get_all(
                [
                    w.call(LearnerWorker.listen, p.address, p.scratch)
                    for w, p in zip(self.workers, processes, strict=True)
                ]
            )
            assert places[0]
            self.tell(LearnerWorker.meet, places[0])

    @property
    def single_agent(self) -> list[Worker[SingleAgentWorker]]:
        """The same workers, for the calls that a job with several agents never makes."""
        return cast(list[Worker[SingleAgentWorker]], self.workers)

    def tell(self, method: Callable[Concatenate[LearnerWorker, P], T], *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Calls each, and waits."""
        return self._get_all([worker.call(method, *args, **kwargs) for worker in self.workers])

    def learn(
        self, arguments: Callable[[int], Sequence[Any]], fragments: Fragments
    ) -> tuple[list[Future[Report]], Future[Weights]]:
        """Starts a round, with each rank's `arguments` before its fragments. Gives the reports and weights to come."""
        results = [
            worker.call_for_two(LearnerWorker.learn, *arguments(rank), *self.parts(fragments, rank))
            for rank, worker in enumerate(self.workers)
        ]
        return [report for report, _ in results], results[0][1]

    def report(self, reports: Sequence[Future[Report]]) -> Report:
        return Report.combined(self._get_all(reports))

    def compare(self) -> None:
        """Each takes its own steps, so only unlike hardware or software can part them."""
        if len(self.workers) > 1 and not self._drifted and len(set(self.tell(LearnerWorker.digest))) > 1:
            self._drifted = True
            log.warning("the learners' weights differ, so this run won't repeat; give them nodes of one kind")

    def parts(self, fragments: Fragments, rank: int) -> list[Collected | Elsewhere]:
        """A learner is sent only the fragments that hold some of its envs."""
        if self._plan.setup.agent_spec:  # How many moves each holds is not known here.
            return [fragment for _, fragment in fragments]
        sizes = [self._plan.shard_sizes[shard] for shard, _ in fragments]
        envs = share_out(sum(sizes), len(self.workers), self._plan.unit)[rank]
        wanted = zip(fragments, sizes, overlapping(sizes, envs), strict=True)
        return [fragment if needed else Elsewhere(size) for (_, fragment), size, needed in wanted]

    def _get_all(self, futures: Sequence[Future[T]]) -> list[T]:
        """As they come, since the others wait for ever for one that has failed."""
        waiting = list(futures)
        while len(waiting) > 1:
            self._runtime.get(done := self._runtime.wait(waiting, 1, None)[0])
            waiting.remove(done)
        return [self._runtime.get(future) for future in futures]
