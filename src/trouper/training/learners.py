"""A run's learners, which the runner drives as one."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from trouper.experience import Elsewhere, Report, overlapping, share_out
from trouper.runtime.base import Future, Runtime
from trouper.training.plan import Plan

log = logging.getLogger(__name__)

Fragments = Sequence[tuple[int, Future]]  # each with its env shard


class Learners:
    def __init__(self, plan: Plan, runtime: Runtime, cpus: float, gpus: float) -> None:
        self._plan, self._runtime = plan.learner, runtime
        target, count = f"trouper.workers.{_kind(plan)}", self._plan.learners
        if count > 1 and plan.job.resources.actors == 0:
            self.workers = [
                runtime.start(
                    "the learners", "trouper.workers.local_learners:LocalLearners", target, self._plan, cpus=cpus
                )
            ]
        else:
            names = [f"learner {rank}" for rank in range(count)] if count > 1 else ["the learner"]
            self.workers = [
                runtime.start(name, target, replace(self._plan, rank=rank), cpus=cpus, gpus=gpus)
                for rank, name in enumerate(names)
            ]
        self.first = self.workers[0]  # They all hold the same weights and state.
        self._drifted = False

    def connect(self) -> None:
        """Once they are all ready."""
        if len(self.workers) > 1:
            processes = [self._runtime.get(worker.ready) for worker in self.workers]
            places = self._get_all(
                [w.call("listen", p.address, p.scratch) for w, p in zip(self.workers, processes, strict=True)]
            )
            self.tell("meet", places[0])

    def tell(self, method: str, *args: Any) -> list[Any]:
        """Calls each, and waits."""
        return self._get_all([worker.call(method, *args) for worker in self.workers])

    def learn(self, arguments: Callable[[int], Sequence[Any]], fragments: Fragments) -> tuple[list[Future], Future]:
        """Starts a round, with each rank's `arguments` before its fragments. Gives the reports and weights to come."""
        results = [
            worker.call_for_two("learn", *arguments(rank), *self.parts(fragments, rank))
            for rank, worker in enumerate(self.workers)
        ]
        return [report for report, _ in results], results[0][1]

    def report(self, reports: Sequence[Future]) -> Report:
        return Report.of_team(self._get_all(reports))

    def compare(self) -> None:
        """Each takes its own steps, so only unlike hardware or software can part them."""
        if len(self.workers) > 1 and not self._drifted and len(set(self.tell("digest"))) > 1:
            self._drifted = True
            log.warning("the learners' weights differ, so this run won't repeat; give them nodes of one kind")

    def parts(self, fragments: Fragments, rank: int) -> list[Future | Elsewhere]:
        """A learner is sent only the fragments that hold some of its envs."""
        if self._plan.setup.agent_spec:  # How many moves each holds is not known here.
            return [fragment for _, fragment in fragments]
        sizes = [self._plan.shard_sizes[shard] for shard, _ in fragments]
        envs = share_out(sum(sizes), len(self.workers), self._plan.unit)[rank]
        wanted = zip(fragments, sizes, overlapping(sizes, envs), strict=True)
        return [fragment if needed else Elsewhere(size) for (_, fragment), size, needed in wanted]

    def _get_all(self, futures: Sequence[Future]) -> list[Any]:
        """As they come, since the others wait for ever for one that has failed."""
        waiting = list(futures)
        while len(waiting) > 1:
            self._runtime.get(done := self._runtime.wait(waiting, 1, None)[0])
            waiting.remove(done)
        return [self._runtime.get(future) for future in futures]


def _kind(plan: Plan) -> str:
    if plan.policy_mapping:
        return "multi_agent_learner:MultiAgentLearner"
    if not plan.job.replay:
        return "trajectory_learner:TrajectoryLearner"
    return "replay_learner:ReplayLearner" if plan.replay_shards else "replay_learner:DeviceReplayLearner"
