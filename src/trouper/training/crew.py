"""A run's workers, and the calls that the runner makes on them. Only references pass through here."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trouper.arrays import State
from trouper.errors import RunError
from trouper.experience import Report
from trouper.runtime.base import Future, Process, Runtime, Worker
from trouper.storage.checkpoints import Checkpoint, Checkpoints
from trouper.training.feeds import start_feed
from trouper.training.learners import Fragments, Learners
from trouper.training.placement import Placement
from trouper.training.plan import Plan
from trouper.weights import Weights
from trouper.workers.evaluation import Score, Trial

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 20


class Crew:
    def __init__(self, plan: Plan, placement: Placement, runtime: Runtime, checkpoints: Checkpoints) -> None:
        job, workers = plan.job, placement.actors + plan.job.resources.learners
        self.runtime, self._plan, self._placement = runtime, plan, placement
        # Each worker reserves a CPU, or an equal fraction of one where the cluster would never have that many.
        self._cpus = math.floor(1000 / math.ceil(workers / max(1, runtime.cpus()))) / 1000
        self._learners = Learners(plan, runtime, self._cpus, placement.learner_gpus)
        self._feed = start_feed(plan, runtime, self._learners, checkpoints)
        self._actors: list[Worker] = []
        self._server = runtime.start(
            "the parameter server",
            "trouper.workers.parameter_server:ParameterServer",
            job.rollout.lag,
            bool(job.league),
            cpus=0,
        )
        self._most_shards = max(Counter(placement.hosts).values())  # on one host
        self._published: dict[int, Future] = {}
        self._last_asked: dict[int, Future] = {}  # by host
        self.version = 0  # the newest, which the learner may still be making
        self._learned = [0] * plan.shards  # how many of each shard's fragments the learner has been given

    def processes(self, on_patience_lost: Callable[[], None]) -> Iterator[tuple[str, Process]]:
        """Starts the actors, and gives each worker's role and process as it comes up."""
        roles = {learner.ready: "learner" for learner in self._learners.workers}
        if any(self._placement.actor_gpus):  # Or Ray could spread the actors' fractions over the learners' GPUs.
            yield from self._come_up(roles, on_patience_lost)
        for i, gpus in enumerate(self._placement.actor_gpus):
            target = "trouper.workers.actor:Actor"
            self._actors.append(self.runtime.start(f"actor {i}", target, self._plan.setup, cpus=self._cpus, gpus=gpus))
        roles |= {actor.ready: "actor" for actor in self._actors}
        roles |= {shard.ready: "replay" for shard in self._feed.replays} | {self._server.ready: "parameter_server"}
        yield from self._come_up(roles, on_patience_lost)
        self._learners.connect()

    def _come_up(self, roles: dict[Future, str], on_patience_lost: Callable[[], None]) -> Iterator[tuple[str, Process]]:
        """Empties `roles`."""
        started, warned = time.monotonic(), False
        while roles:
            for ready in self.runtime.wait(list(roles), 1, timeout=1):
                yield roles.pop(ready), self.runtime.get(ready)
            if roles and time.monotonic() - started > _PATIENCE_SECONDS:
                if not warned:
                    log.warning(
                        f"waiting for {len(roles)} workers to start: the cluster has {self.runtime.cpus()} CPUs, "
                        "and they, its GPUs or its memory may be taken. Free some, add a node, or lower "
                        "resources.actors."
                    )
                warned = True
                on_patience_lost()

    def begin(self, checkpoint: Checkpoint | None) -> list[str]:
        """Builds the shards and publishes the first weights. Gives the reasons why a resume is inexact."""
        snapshots = checkpoint.state["shards"] if checkpoint else [None] * self._plan.shards
        built = [self._ask(i, "host", self._plan.shard(i), snapshot) for i, snapshot in enumerate(snapshots)]
        reasons = []
        if checkpoint is None:
            if origin := self._plan.origin:
                self._learners.tell("warm_start", origin.weights, origin.algorithm)
            self._publish(0, self._learners.first.call("weights"))
        else:
            state, newest = checkpoint.state, checkpoint.policy.weights
            self._learners.tell("load", state["learner"], newest)
            for older in state["older_weights"]:
                self._publish(older["version"], Weights.pack(older["version"], older["arrays"]))
            self._publish(newest.version, newest)
            self.runtime.get(self._server.call("load_pool", state["pool"]))
            self._learned = list(state["learned"])
            reasons = self._feed.restore(checkpoint)
        # A rebuild replays whole episodes, so it can't be held to the time of a fragment.
        return reasons + [reason for reason in map(self.runtime.get, built) if reason]

    def collect(self, shard: int, version: int) -> Future:
        fragment = self._host(shard).call("collect", shard, self._learned[shard], self._published[version])
        self._last_asked[self.host_of(shard)] = fragment
        return fragment

    def learn(self, fragments: Fragments, upcoming: Fragments) -> list[Future]:
        """Starts a round, and gives the learners' reports to come. Pass them to `finish` before the next."""
        reports, weights = self._feed.learn(self.version, fragments, upcoming)
        self._publish(self.version + 1, weights)
        for shard, _ in fragments:
            self._learned[shard] += 1
        return reports

    def finish(self, reports: Sequence[Future]) -> Report:
        return self._feed.finish(self._learners.report(reports))

    def wait_for_actors(self, futures: Sequence[Future], count: int, calls: int = 1) -> list[Future]:
        """Waits as long as `calls` fragments of each shard may take, on the actor with the most shards."""
        timeout = self._plan.job.rollout.timeout_s
        done = self.runtime.wait(futures, count, timeout * calls * self._most_shards)
        if len(done) < count:
            raise RunError(
                f"{self._plan.job.env.name} gave no fragment within rollout.timeout_s ({timeout:g} s): "
                "the env hangs, or needs a longer time-out or a shorter rollout.length"
            )
        return done

    def evaluate(self, trial: Trial) -> Score:
        # An evaluation has no time limit, but the fragments that it queues behind do.
        shard = next((i for i, source in enumerate(self._plan.sources.by_shard) if source is trial.source), 0)
        self.wait_for_actors([self._last_asked[self.host_of(shard)]], 1, calls=self._plan.job.rollout.lag + 1)
        score: Score = self.runtime.get(self._ask(shard, "evaluate", trial, self._published[self.version]))
        return score

    def state(self) -> tuple[Weights, State, list[list[str]] | None]:
        """The newest weights, all else that `begin` needs, and the replay's segments. Call it between rounds."""
        learner, versions = self._learners.first.call("state"), self._server.call("versions")
        shards = [self._ask(i, "snapshot", i, learned) for i, learned in enumerate(self._learned)]
        self.wait_for_actors(shards, len(shards), calls=self._plan.job.rollout.lag + 1)
        *older, newest = self.runtime.get(versions)
        older = older if self._plan.job.rollout.order == "fixed" else []
        self._learners.compare()
        of_feed, segments = self._feed.state()
        state = {
            "learner": self.runtime.get(learner),
            "older_weights": [{"version": weights.version, "arrays": weights.unpack()} for weights in older],
            "shards": [self.runtime.get(shard) for shard in shards],
            "pool": self.runtime.get(self._server.call("pool")),
            "learned": list(self._learned),
        }
        return newest, state | of_feed, segments

    def close(self) -> None:
        self._feed.close()

    @property
    def has_one_learner(self) -> bool:
        return self._plan.job.resources.learners == 1

    def host_of(self, shard: int) -> int:
        return self._placement.hosts[shard]

    def _host(self, shard: int) -> Worker:
        return [*self._actors, *self._learners.workers][self.host_of(shard)]

    def _ask(self, shard: int, method: str, *args: Any) -> Future:
        """Calls the `Actor` that has a shard, which may be the one inside a learner."""
        return self._host(shard).call("residents." * (self.host_of(shard) >= len(self._actors)) + method, *args)

    def _publish(self, version: int, weights: Any) -> None:
        self._published[version] = self._server.call("publish", weights)
        self._published.pop(version - self._plan.job.rollout.lag - 1, None)
        self.version = version
