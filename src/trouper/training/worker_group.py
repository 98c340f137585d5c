"""A run's workers, and the calls that the runner makes on them. Only references pass through here."""

import math
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from trouper.arrays import State
from trouper.envs.calls import EnvCall
from trouper.experience import Report
from trouper.learner.parameter_server import ParameterServer
from trouper.learner.worker import LearnerWorker
from trouper.rollout.central.messages import SERVER
from trouper.rollout.central.server import InferenceServer
from trouper.rollout.evaluation import Score, Trial
from trouper.runtime.base import Future, Runtime, Worker, awaited
from trouper.storage.checkpoints import Checkpoint, Checkpoints
from trouper.training.allowance import Allowance
from trouper.training.call_log import CallLog
from trouper.training.feeds import start_feed
from trouper.training.hosts import Hosts
from trouper.training.incidents import Incidents
from trouper.training.learners import Learners
from trouper.training.mover import Mover
from trouper.training.placement import Placement
from trouper.training.plan import Plan
from trouper.training.requests import Request
from trouper.training.scaling import Scaler
from trouper.training.starting import come_up
from trouper.weights import Weights

_SECONDS_BETWEEN_LOOKS = 1  # for nodes that are leaving


class WorkerGroup:
    """A run's workers. It replaces a lost actor; after any other `RetryableError`, build a new group."""

    def __init__(
        self,
        plan: Plan,
        placement: Placement,
        runtime: Runtime,
        checkpoints: Checkpoints,
        incidents: Incidents,
        allowance: Allowance | None,
    ) -> None:
        self._scaler = Scaler(plan, placement, runtime, allowance) if allowance else None
        placement = self._scaler.first_placement() if self._scaler else placement
        job, workers = plan.job, placement.actors + plan.job.resources.learners + bool(plan.inference)
        self._runtime, self._plan, self._placement, self._incidents = runtime, plan, placement, incidents
        runtime.prepare(job.rollout.timeout_s, plan.variables)
        # Each worker reserves a CPU, or an equal fraction of one where the cluster would never have that many.
        self._cpus = math.floor(1000 / math.ceil(workers / max(1, runtime.cpus()))) / 1000
        self._learners = Learners(plan, runtime, self._cpus, placement.learner_gpus)
        self._feed = start_feed(plan, runtime, self._learners, checkpoints)
        self.hosts = Hosts(plan, placement, runtime, self._learners.single_agent, incidents)
        self._server = runtime.start(
            "the parameter server",
            partial(ParameterServer, job.rollout.lag, bool(job.league)),
            cpus=0,
        )
        self._inference: Worker[InferenceServer] | None = None
        self._mover = Mover(self.hosts, runtime, placement.most_actors) if placement.most_actors else None
        self._next_look = 0.0
        self._published: dict[int, Future[Weights]] = {}
        self.version = 0  # the newest, which the learner may still be making
        self._is_learning, self.is_open = False, True

    def assemble(self) -> None:
        """Starts the actors, and waits for every worker."""
        roles: dict[Worker[Any], str] = dict.fromkeys(self._learners.workers, "learner")
        placement, inference = self._placement, self._plan.inference
        if any(placement.actor_gpus) or placement.server_gpus:  # Or Ray could spread fractions over the learners' GPUs.
            come_up(self._runtime, roles, self._incidents)
            roles = {}
        if inference:
            build = partial(InferenceServer, inference)
            self._inference = self._runtime.start(SERVER, build, cpus=self._cpus, gpus=placement.server_gpus)
            roles[self._inference] = "inference"
        roles |= dict.fromkeys(self.hosts.start(self._cpus), "actor")
        roles |= dict.fromkeys(self._feed.replays, "replay") | {self._server: "parameter_server"}
        come_up(self._runtime, roles, self._incidents)
        self._learners.connect()
        if inference and self._inference:
            address = self._runtime.get(self._inference.ready).address if placement.is_on_ray else None
            endpoint = self._runtime.get(self._inference.call(InferenceServer.open, address))
            self.hosts.endpoints = dict.fromkeys(inference.sizes, endpoint)

    def begin(self, checkpoint: Checkpoint | None) -> None:
        """Builds the shards and publishes the first weights."""
        if checkpoint is None:
            building = self.hosts.build([None] * self._plan.shards, [0] * self._plan.shards)
            if origin := self._plan.origin:
                self._learners.tell(LearnerWorker.warm_start, origin.weights, origin.algorithm)
            self._publish(0, awaited(self._learners.first.call(LearnerWorker.weights)))
        else:
            state, newest = checkpoint.state, checkpoint.policy.weights
            self.hosts.calls = CallLog(state.get("env_calls"))
            building = self.hosts.build(state["shards"], state["learned"])
            self._incidents.rebuilt(self._feed.restore(checkpoint))
            self._incidents.rebuilt(self._learners.tell(LearnerWorker.load, state["learner"], newest)[0])
            for older in state["older_weights"]:
                self._publish(older["version"], Weights.pack(older["version"], older["arrays"]))
            self._publish(newest.version, newest)
            self._runtime.get(self._server.call(ParameterServer.load_pool, state["pool"]))
        self.hosts.built(building)

    def collect(self, shards: Sequence[int], version: int) -> list[Request]:
        return self.hosts.ask(shards, version, self._published[version])

    def learn(self, requests: Sequence[Request], upcoming: Sequence[Request]) -> list[Future[Report]]:
        """Starts a round, and gives the learners' reports to come. Pass them to `finish` before the next.

        It first waits for the fragments, since one that failed would leave some workers a round ahead of the others.
        """
        self.hosts.wait(requests, len(requests))
        self._is_learning = True
        now, later = ([(request.shard, request.fragment) for request in some] for some in (requests, upcoming))
        reports, weights = self._feed.learn(self.version, now, later)
        self._publish(self.version + 1, awaited(weights))
        self.hosts.hand_over(requests)
        return reports

    def finish(self, reports: Sequence[Future[Report]]) -> Report:
        report = self._feed.finish(self._learners.report(reports))
        self._is_learning = False
        return report

    @property
    def is_at_last_round(self) -> bool:
        """Whether `state` can give the end of the last round at once, although the next is being collected."""
        return not (self._is_learning or self.hosts.has_residents)

    def rescale(self, unsaved: str) -> None:
        """Adds or ends actors, as spare CPUs and the run's allowance decide. Call it between rounds, like the next.

        `unsaved` says what the run's checkpoints lack, if anything, which the scheduler is then told.
        """
        if self._scaler:
            self._scaler.before_merging(self.hosts)
        if self._mover:
            self._mover.between_rounds(self._scaler.allowed_actors if self._scaler else sys.maxsize)
        if self._scaler:
            self._scaler.between_rounds(self.hosts, self._mover.unmovable if self._mover else "", unsaved)

    def evacuate(self) -> bool:
        """Moves shards off the nodes that are leaving. It gives False if a worker that can't move is left on one."""
        if not self._placement.is_on_a_cluster or time.monotonic() < self._next_look:
            return True
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if not (leaving := self._runtime.leaving_nodes()):
            return True
        if self._mover:
            self._mover.evacuate(leaving)
        others: list[Worker[Any]] = [*self._learners.workers, *self._feed.replays, *filter(None, [self._inference])]
        nodes = [self._runtime.get(worker.ready).node_id for worker in others]
        return leaving.isdisjoint([*nodes, *(seat.node for seat in self.hosts.seats())])

    def evaluate(self, trial: Trial) -> Score:
        return self.hosts.evaluate(trial, self._published[self.version])

    def call_envs(self, callback: str, call: EnvCall) -> None:
        """In fixed order, it comes before the first round that the newest weights collect."""
        rollout = self._plan.job.rollout
        self.hosts.schedule(callback, call, rollout.lag if self.version and rollout.order == "fixed" else 0)

    def weights(self) -> Weights:
        """Gives the newest. Call it between rounds, like the next."""
        return self._runtime.get(self._published[self.version])

    def learner_state(self) -> State:
        return self._runtime.get(self._learners.first.call(LearnerWorker.state))

    def state(self) -> tuple[Weights, State, list[list[str]] | None]:
        """The newest weights, all else that `begin` needs, and the replay's segments. Call it between rounds."""
        feed_state, segments = self._feed.state()  # which takes rows out of the state of a learner with a replay
        learner, versions = self._learners.first.call(LearnerWorker.state), self._server.call(ParameterServer.versions)
        shards = self.hosts.snapshots()
        *older, newest = self._runtime.get(versions)
        older = older if self._plan.job.rollout.order == "fixed" else []
        self._learners.compare()
        state = {
            "learner": self._runtime.get(learner),
            "older_weights": [{"version": weights.version, "arrays": weights.unpack()} for weights in older],
            "shards": shards,
            "pool": self._runtime.get(self._server.call(ParameterServer.pool)),
            "learned": list(self.hosts.learned),
            "env_calls": self.hosts.calls.state(),
        }
        return newest, state | feed_state, segments

    def close(self) -> None:
        self.is_open = False
        self._feed.close()

    @property
    def has_one_learner(self) -> bool:
        return self._plan.job.resources.learners == 1

    def _publish(self, version: int, weights: Weights) -> None:
        self._published[version] = self._server.call(ParameterServer.publish, weights)
        if self._inference:
            self._inference.call(InferenceServer.load, awaited(self._published[version]))
        self._published.pop(version - self._plan.job.rollout.lag - 1, None)
        self.version = version
