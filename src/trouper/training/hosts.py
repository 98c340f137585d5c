"""The processes that step a run's shards. A lost actor is replaced here, and no one else sees more than a delay."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from trouper.arrays import State
from trouper.envs.calls import EnvCall
from trouper.envs.watchdog import SECONDS_TO_BUILD
from trouper.errors import EnvFault, EvaluationFailed, RetryableError, RunError, WorkerLost
from trouper.learner.worker import SingleAgentWorker
from trouper.objects import label_of
from trouper.rollout.actor import Actor
from trouper.rollout.central.messages import Endpoint
from trouper.rollout.evaluation import Score, Trial
from trouper.rollout.journal import Journal
from trouper.rollout.setup import ShardPlan
from trouper.runtime.base import ANY_NODE, EACH_NODE, Future, Runtime, Worker, awaited
from trouper.training.call_log import CallLog, Entry
from trouper.training.incidents import Incidents
from trouper.training.placement import Placement, can_move
from trouper.training.plan import Plan
from trouper.training.requests import Request, grouped, send_to_actor, send_to_learner
from trouper.training.spreading import Seat
from trouper.training.starting import come_up
from trouper.weights import Weights

P = ParamSpec("P")
T = TypeVar("T")

_FEW = 4
_GRACE_SECONDS = 3.0  # for an actor's own watchdog to come first, since that has a traceback


class Hosts:
    """They are the first actors, the learners, whose shards are lost with them, and any later actors."""

    def __init__(
        self,
        plan: Plan,
        placement: Placement,
        runtime: Runtime,
        learners: Sequence[Worker[SingleAgentWorker]],
        incidents: Incidents,
    ) -> None:
        self._plan, self._placement, self._runtime, self._incidents = plan, placement, runtime, incidents
        self._learners = dict(enumerate(learners, placement.actors))
        self._workers: dict[int, Worker[Any]] = dict(self._learners)  # and the actors
        self.by_shard = list(placement.hosts)
        self._numbers, self._recruits = count(placement.actors + len(learners)), dict[Worker[Actor], int]()
        self._timeout = plan.job.rollout.timeout_s
        self._journals: list[Journal] = []  # each shard as it was after `learned` fragments
        self.learned: list[int] = []  # how many of each shard's fragments the learner has been given
        self._open: list[Request] = []  # those that it hasn't, oldest first
        self._asked: list[int] = []  # how many it has been asked for
        self.calls = CallLog()
        self._cold: set[int] = set()  # hosts that have yet to build their policy
        self._cpus = 0.0
        self.endpoints: dict[int, Endpoint] = {}  # of the inference server, for the shards that it serves

    def start(self, cpus: float) -> list[Worker[Actor]]:
        self._cpus = cpus
        return [self._start(actor) for actor in range(self._placement.actors)]

    @property
    def actors(self) -> int:
        return len(self._workers) - len(self._learners)

    @property
    def has_residents(self) -> bool:
        """Whether any shard lives in a learner's process."""
        return not self._learners.keys().isdisjoint(self.by_shard)

    def seats(self) -> list[Seat]:
        """Only the shards of actors with no GPU can move, and not all of those."""
        seats = []
        for host, worker in self._workers.items():
            shards, node = self._shards_of(host), self._runtime.get(worker.ready).node_id
            fixed = host in self._learners or self._gpus(host) or not can_move(self._plan, shards)
            seats.append(Seat(node, worker.reserved, () if fixed else shards, host))
        return seats

    def recruit(self, node: str) -> Worker[Actor]:
        """An actor to `move` shards to."""
        host = next(self._numbers)
        actor = self._runtime.start(f"actor {host}", partial(Actor, self._plan.setup), cpus=1, node=node)
        self._recruits[actor] = host
        return actor

    def move(self, shards: Sequence[int], actor: Worker[Actor]) -> str:
        """Raises, or gives a reason, if they can't be rebuilt exactly. Their hosts then keep them."""
        host, process = self._recruits.pop(actor), self._runtime.get(actor.ready)
        if reason := self._copy_to(dict.fromkeys(shards, actor)):
            return reason
        self._incidents.started("actor", process)
        self._workers[host] = actor
        self._cold.add(host)
        self._switch_to(dict.fromkeys(shards, host))
        return ""

    def merge(self, destinations: Mapping[int, int]) -> str:
        """Does what `move` does, with actors that have shards already. It takes each shard's new host."""
        self._drain(set(destinations.values()))  # which replaces any that has been lost
        if reason := self._copy_to({shard: self._workers[host] for shard, host in destinations.items()}):
            return reason
        self._switch_to(destinations)
        return ""

    def _copy_to(self, actors: Mapping[int, Worker[Actor]]) -> str:
        """Builds each shard on another actor too. Unless all of those copies are exact, it drops them again."""
        # The inference server would drop one actor's request if two asked for the same shard.
        self._drain({self._host(shard) for shard in actors if shard in self.endpoints})
        building = {
            own.call(Actor.host, self._shard_plan(i), self._journals[i].snapshot()): i for i, own in actors.items()
        }
        is_exact = False
        try:
            reason = next(filter(None, self._reasons(building)), "")
            is_exact = not reason
        finally:
            for shard, actor in () if is_exact else actors.items():
                actor.call(Actor.drop, shard)
        return reason

    def _switch_to(self, destinations: Mapping[int, int]) -> None:
        leaving = set(map(self._host, destinations))
        for shard, host in destinations.items():
            self._call(shard, Actor.drop, shard)
            self.by_shard[shard] = host
        for host in sorted(set(destinations.values())):
            shards = [shard for shard in destinations if destinations[shard] == host]
            self._incidents.moved(shards, self._runtime.get(self._workers[host].ready))
        self._runtime.stop([self._workers.pop(old) for old in leaving if not self._shards_of(old)])
        self._send_again(list(destinations))

    def ask_why_inexact(self) -> list[Future[str]]:
        """Asks each host whether it knows that a rebuild of its shards would not be exact."""
        one_of_each = {host: shard for shard, host in enumerate(self.by_shard)}
        return [self._call(shard, Actor.why_inexact) for shard in one_of_each.values()]

    def build(self, snapshots: Sequence[State | None], learned: Sequence[int]) -> dict[Future[str], int]:
        """Starts on every shard. Pass the result to `built`."""
        self._journals, self.learned = [Journal(snapshot) for snapshot in snapshots], list(learned)
        self._asked = list(learned)
        return self._build(range(self._plan.shards))

    def built(self, building: dict[Future[str], int]) -> None:
        self._incidents.rebuilt(self._reasons(building))

    def _reasons(self, building: dict[Future[str], int]) -> list[str]:
        # A replay takes no longer than the run has, but it may be on a slower node. This is for a frozen process only.
        reasons, patience = [], 3 * self._incidents.seconds + 2 * (self._timeout + SECONDS_TO_BUILD)
        for future, shard in building.items():
            if not self._runtime.wait([future], 1, patience):
                raise self._silence(shard)
            reasons.append(self._runtime.get(future))
        return reasons

    def ask(self, shards: Sequence[int], version: int, weights: Future[Weights]) -> list[Request]:
        requests = [Request(shard, version, weights, self.calls.due(shard, self._asked[shard])) for shard in shards]
        for shard in shards:
            self._asked[shard] += 1
        self._open += requests
        self._send(requests)
        return requests

    def wait(self, requests: Sequence[Request], count: int, unless: Sequence[Future[Any]] = ()) -> bool:
        """Until `count` of them have arrived, or else one of the other futures is done. Says whether they have."""
        while len(requests) - len(flying := [request for request in requests if not request.arrived]) < count:
            batches = grouped(flying, lambda request: request.receipt)
            cold = self._cold and any(self._host(request.shard) in self._cold for request in flying)
            longest = self._timeout * max((request.batch_size for request in flying), default=1)
            patience = longest * 1.1 + _GRACE_SECONDS + SECONDS_TO_BUILD * bool(cold)
            done = self._runtime.wait([*unless, *batches], 1, None if unless else patience)
            if done and done[0] in unless:
                return False
            if not done:
                if not self._runtime.wait([flying[0].weights], 1, 0):
                    silence = f"the parameter server gave no weights within rollout.timeout_s ({self._timeout:g} s)"
                    raise WorkerLost(silence, "the parameter server")
                self._replace(self._host(flying[0].shard), self._silence(flying[0].shard, flying[0].batch_size))
            elif len(batches) > _FEW:  # One at a time, they would cost the square of their number.
                done = self._runtime.wait(list(batches), len(batches), 0)
            self._receive([batches[receipt] for receipt in done])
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
        asked = {shard: self._call(shard, Actor.snapshot, shard, self.learned[shard]) for shard in residents}
        return [self._runtime.get(asked[i]) if i in asked else own.snapshot() for i, own in enumerate(self._journals)]

    def schedule(self, callback: str, call: EnvCall, delay: int) -> None:
        """A shard makes it before the next fragment that it is asked for, and `delay` ahead of the learner at least."""
        fragments = [max(asked, learned + delay) for asked, learned in zip(self._asked, self.learned, strict=True)]
        self.calls.add(Entry(fragments, callback, call), self.learned)

    def problem_with(self, call: EnvCall) -> str:
        """Asks a shard of each env why it couldn't take a call. It gives "" if all can."""
        for source, shard in {source: shard for shard, source in enumerate(self._plan.sources.by_shard)}.items():
            if problem := self._answer(shard, Actor.problem_with, shard, call):
                return f"{label_of(source.settings.name)}: {problem}"
        return ""

    def evaluate(self, trial: Trial, weights: Future[Weights]) -> Score:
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

    def _try_to_evaluate(self, shard: int, trial: Trial, weights: Future[Weights]) -> Score | None:
        try:
            return self._runtime.get(self._call(shard, Actor.evaluate, trial, awaited(weights)))
        except EnvFault as fault:
            self._incidents.record_retry(fault, "evaluating again")
            return None

    def _answer(self, shard: int, method: Callable[Concatenate[Actor, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Waits for a quick call on a shard's actor, which it replaces if that is lost."""
        while True:
            self._drain({self._host(shard)})
            try:
                return self._runtime.get(self._call(shard, method, *args, **kwargs))
            except WorkerLost as loss:
                self._replace(self._host(shard), loss)

    def _receive(self, batches: Sequence[Sequence[Request]]) -> None:
        for batch in batches:
            host = self._host(batch[0].shard)
            try:
                changes = self._runtime.get(batch[0].receipt)
            except RetryableError as failure:
                self._replace(host, failure)
                return  # Some of the others may have been asked for again.
            for request in batch:
                request.changes, request.arrived = changes[request.place] if changes else None, True
            self._cold.discard(host)

    def _replace(self, host: int, failure: RetryableError) -> None:
        """Replaces an actor, or raises the failure if a new actor would not cure it."""
        shards = self._shards_of(host)
        while True:
            if not self._placement.is_on_ray and any(s.own_process for s in self._plan.sources.by_shard):
                raise RunError(str(failure)) from failure.__cause__  # This process can't build its simulator again.
            name = self._workers[host].name
            if host in self._learners or not (isinstance(failure, EnvFault) or failure.culprit == name):
                raise failure
            if isinstance(failure, WorkerLost):
                failure = WorkerLost(f"{failure}. It had {', '.join(map(self._describe, shards))}", name)
            self._incidents.record_retry(failure, f"replacing {name}")
            self._runtime.stop([self._workers[host]])
            actor = self._start(host)
            try:
                come_up(self._runtime, {actor: "actor"}, self._incidents)
                self.built(self._build(shards))
                break
            except RetryableError as next_failure:
                failure = next_failure
        self._send_again(shards)

    def _send_again(self, shards: Sequence[int]) -> None:
        self._send([request for request in self._open if request.shard in shards])

    def _start(self, actor: int) -> Worker[Actor]:
        """Spread out, fewer are lost with a node. Those with a share of a GPU are packed."""
        node = ANY_NODE if (gpus := self._gpus(actor)) else EACH_NODE
        self._workers[actor] = self._runtime.start(
            f"actor {actor}", partial(Actor, self._plan.setup), cpus=self._cpus, gpus=gpus, node=node
        )
        return self._workers[actor]

    def _build(self, shards: Sequence[int]) -> dict[Future[str], int]:
        self._cold |= set(map(self._host, shards))
        return {self._call(i, Actor.host, self._shard_plan(i), self._journals[i].snapshot()): i for i in shards}

    def _shard_plan(self, shard: int) -> ShardPlan:
        calls = self.calls.made(shard, self.learned[shard])
        return replace(self._plan.shard(shard), calls=calls, server=self.endpoints.get(shard))

    def _send(self, requests: Sequence[Request]) -> None:
        for (host, _), own in grouped(requests, lambda own: (self._host(own.shard), own.version)).items():
            if learner := self._learners.get(host):
                send_to_learner(learner, own, self.learned)
            else:
                send_to_actor(self._workers[host], own)
        for request in requests:
            request.changes, request.arrived = None, False

    def _drain(self, hosts: set[int]) -> None:
        requests = [request for request in self._open if self._host(request.shard) in hosts]
        self.wait(requests, len(requests))

    def _silence(self, shard: int, batch_size: int = 1) -> EnvFault:
        others = f" for each of its actor's {batch_size} shards" if batch_size > 1 else ""
        return EnvFault(
            f"{self._describe(shard)} gave no fragment within rollout.timeout_s ({self._timeout:g} s){others}: an env "
            "or its process hangs, or it needs a longer time-out or a shorter rollout.length",
            f"shard {shard}",
        )

    def _describe(self, shard: int) -> str:
        return f"shard {shard} ({self._plan.sources.by_shard[shard].settings.name}, seed {self._plan.job.seed})"

    def _host(self, shard: int) -> int:
        return self.by_shard[shard]

    def _shards_of(self, host: int) -> tuple[int, ...]:
        return tuple(shard for shard, own in enumerate(self.by_shard) if own == host)

    def _gpus(self, actor: int) -> float:
        return self._placement.actor_gpus[actor] if actor < self._placement.actors else 0

    def _is_resident(self, shard: int) -> bool:
        return self._host(shard) in self._learners

    def _call(
        self, shard: int, method: Callable[Concatenate[Actor, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Calls the `Actor` that has a shard, which may be the one inside a learner."""
        if learner := self._learners.get(self._host(shard)):
            return learner.call(SingleAgentWorker.call_residents, method, *args, **kwargs)
        return self._workers[self._host(shard)].call(method, *args, **kwargs)
