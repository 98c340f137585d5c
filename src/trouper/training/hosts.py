"""The processes that step a run's shards. A lost actor is replaced here, and no one else sees more than a delay."""

from collections.abc import Sequence
from dataclasses import dataclass

from trouper.arrays import State
from trouper.envs.watchdog import SECONDS_TO_BUILD
from trouper.errors import EnvFault, EvaluationFailed, RunError, Setback, WorkerLost
from trouper.runtime.base import Future, Runtime, Worker
from trouper.training.incidents import Incidents
from trouper.training.placement import Placement
from trouper.training.plan import Plan
from trouper.training.starting import come_up
from trouper.workers.evaluation import Score, Trial
from trouper.workers.journal import Journal

_FEW = 4
_GRACE_SECONDS = 3.0  # for an actor's own watchdog to come first, since that has a traceback


@dataclass(eq=False)
class Request:
    """For one fragment. Its futures are replaced if the fragment has to be collected again."""

    shard: int
    version: int
    weights: Future
    fragment: Future = None
    receipt: Future = None  # of the changes to the shard's snapshot
    changes: State | None = None
    arrived: bool = False


class Hosts:
    """They are the actors, and then the learners, whose shards are lost with them."""

    def __init__(
        self, plan: Plan, placement: Placement, runtime: Runtime, learners: Sequence[Worker], incidents: Incidents
    ) -> None:
        self._plan, self._placement, self._runtime, self._incidents = plan, placement, runtime, incidents
        self._workers = dict(enumerate(learners, placement.actors))
        self._timeout = plan.job.rollout.timeout_s
        self._journals: list[Journal] = []  # each shard as it was after `learned` fragments
        self.learned: list[int] = []  # how many of each shard's fragments the learner has been given
        self._open: list[Request] = []  # those that it hasn't, oldest first
        self._cold: set[int] = set()  # hosts that have yet to build their policy
        self._cpus, self._cluster_cpus = 0.0, 0

    def start(self, cpus: float) -> list[Worker]:
        self._cpus, self._cluster_cpus = cpus, self._runtime.cpus()
        return [self._start(actor, cpus) for actor in range(self._placement.actors)]

    def build(self, snapshots: Sequence[State | None], learned: Sequence[int]) -> dict[Future, int]:
        """Starts on every shard. Pass the result to `built`."""
        self._journals, self.learned = [Journal(snapshot) for snapshot in snapshots], list(learned)
        return self._build(range(self._plan.shards))

    def built(self, building: dict[Future, int]) -> None:
        # A replay takes no longer than the run has, but it may be on a slower node. This is for a frozen process only.
        reasons, patience = [], 3 * self._incidents.seconds + 2 * (self._timeout + SECONDS_TO_BUILD)
        for future, shard in building.items():
            if not self._runtime.wait([future], 1, patience):
                raise self._silence(shard)
            reasons.append(self._runtime.get(future))
        self._incidents.rebuilt(reasons)

    def ask(self, shard: int, version: int, weights: Future) -> Request:
        self._open.append(request := Request(shard, version, weights))
        self._send(request)
        return request

    def wait(self, requests: Sequence[Request], count: int, unless: Sequence[Future] = ()) -> bool:
        """Until `count` of them have arrived, or else one of the other futures is done. Says whether they have."""
        while len(requests) - len(flying := {r.receipt: r for r in requests if not r.arrived}) < count:
            cold = self._cold and any(self._host(request.shard) in self._cold for request in flying.values())
            patience = self._timeout * 1.1 + _GRACE_SECONDS + SECONDS_TO_BUILD * bool(cold)
            done = self._runtime.wait([*unless, *flying], 1, None if unless else patience)
            if done and done[0] in unless:
                return False
            if not done:
                oldest = next(iter(flying.values()))
                if not self._runtime.wait([oldest.weights], 1, 0):
                    silence = f"the parameter server gave no weights within rollout.timeout_s ({self._timeout:g} s)"
                    raise WorkerLost(silence, "the parameter server")
                self._replace(self._host(oldest.shard), self._silence(oldest.shard))
            elif len(flying) > _FEW:  # One at a time, they would cost the square of their number.
                done = self._runtime.wait(list(flying), len(flying), 0)
            self._receive([flying[receipt] for receipt in done])
        return True

    def hand_over(self, requests: Sequence[Request]) -> None:
        """The learner has been given these, so they will never be collected again."""
        given = set(requests)
        for request in filter(given.__contains__, self._open):
            self.learned[request.shard] += 1
            if request.changes is not None:
                self._journals[request.shard].add(request.changes)
        self._open = [request for request in self._open if request not in given]

    def snapshots(self) -> list[State | None]:
        """Of each shard, where the learner has got to."""
        residents = [shard for shard in range(self._plan.shards) if self._is_resident(shard)]
        self._drain({self._host(shard) for shard in residents})
        asked = {shard: self._call(shard, "snapshot", shard, self.learned[shard]) for shard in residents}
        return [self._runtime.get(asked[i]) if i in asked else own.snapshot() for i, own in enumerate(self._journals)]

    def evaluate(self, trial: Trial, weights: Future) -> Score:
        """It has no time limit here, but each of its steps has."""
        shard = next((i for i, source in enumerate(self._plan.sources.by_shard) if source is trial.source), 0)
        while True:
            self._drain({self._host(shard)})
            try:
                if score := self._try_to_evaluate(shard, trial, weights):
                    return score
            except WorkerLost as loss:
                self._replace(self._host(shard), loss)
            except RunError as error:
                raise EvaluationFailed(str(error)) from error.__cause__

    def _try_to_evaluate(self, shard: int, trial: Trial, weights: Future) -> Score | None:
        try:
            score: Score = self._runtime.get(self._call(shard, "evaluate", trial, weights))
        except EnvFault as fault:
            self._incidents.forgive(fault, "evaluating again")
            return None
        return score

    def _receive(self, requests: Sequence[Request]) -> None:
        for request in requests:
            try:
                request.changes, request.arrived = self._runtime.get(request.receipt), True
            except Setback as setback:
                self._replace(self._host(request.shard), setback)
                return  # Some of the others may have been asked for again.
            self._cold.discard(self._host(request.shard))

    def _replace(self, host: int, setback: Setback) -> None:
        """Raises the setback if a new actor is no cure for it."""
        shards = [shard for shard in range(self._plan.shards) if self._host(shard) == host]
        while True:
            if self._plan.job.resources.actors == 0 and any(s.own_process for s in self._plan.sources.by_shard):
                raise RunError(str(setback)) from setback.__cause__  # This process can't build its simulator again.
            name = self._workers[host].name
            if host >= self._placement.actors or not (isinstance(setback, EnvFault) or setback.culprit == name):
                raise setback
            if isinstance(setback, WorkerLost):
                setback = WorkerLost(f"{setback}. It had {', '.join(map(self._describe, shards))}", name)
            self._incidents.forgive(setback, f"replacing {name}")
            self._runtime.stop([self._workers[host]])
            # If the cluster has shrunk, the others' reservations may leave no room.
            actor = self._start(host, self._cpus * (self._runtime.cpus() >= self._cluster_cpus))
            try:
                come_up(self._runtime, {actor: "actor"}, self._incidents)
                self.built(self._build(shards))
                break
            except Setback as next_setback:
                setback = next_setback
        for request in self._open:
            if request.shard in shards:
                self._send(request)

    def _start(self, actor: int, cpus: float) -> Worker:
        target, gpus = "trouper.workers.actor:Actor", self._placement.actor_gpus[actor]
        self._workers[actor] = self._runtime.start(f"actor {actor}", target, self._plan.setup, cpus=cpus, gpus=gpus)
        return self._workers[actor]

    def _build(self, shards: Sequence[int]) -> dict[Future, int]:
        self._cold |= set(map(self._host, shards))
        return {self._call(i, "host", self._plan.shard(i), self._journals[i].snapshot()): i for i in shards}

    def _send(self, request: Request) -> None:
        shard, worker = request.shard, self._workers[self._host(request.shard)]
        kept = [self.learned[shard]] * self._is_resident(shard)
        request.fragment, request.receipt = worker.call_for_two("deliver", shard, request.weights, *kept)
        request.changes, request.arrived = None, False

    def _drain(self, hosts: set[int]) -> None:
        requests = [request for request in self._open if self._host(request.shard) in hosts]
        self.wait(requests, len(requests))

    def _silence(self, shard: int) -> EnvFault:
        return EnvFault(
            f"{self._describe(shard)} gave no fragment within rollout.timeout_s ({self._timeout:g} s): the env or its "
            "process hangs, or it needs a longer time-out or a shorter rollout.length",
            f"shard {shard}",
        )

    def _describe(self, shard: int) -> str:
        return f"shard {shard} ({self._plan.sources.by_shard[shard].settings.name}, seed {self._plan.job.seed})"

    def _host(self, shard: int) -> int:
        return self._placement.hosts[shard]

    def _is_resident(self, shard: int) -> bool:
        return self._host(shard) >= self._placement.actors

    def _call(self, shard: int, method: str, *args: object) -> Future:
        """Calls the `Actor` that has a shard, which may be the one inside a learner."""
        return self._workers[self._host(shard)].call("residents." * self._is_resident(shard) + method, *args)
