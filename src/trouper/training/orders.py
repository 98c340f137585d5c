"""The two rules for which fragments make a round, and which weights collect them."""

from collections import deque
from dataclasses import dataclass

from trouper.experience import Report
from trouper.runtime.base import Future
from trouper.training.crew import Crew


class FixedOrder:
    """Round k is fragment k of every shard, in shard order, collected with version max(0, k - lag)."""

    def __init__(self, crew: Crew, shards: int, lag: int) -> None:
        self._crew, self._shards, self._lag = crew, shards, lag
        self._rounds: deque[list[Future]] = deque()  # asked for, and not yet learned from

    def run_round(self) -> Report:
        crew = self._crew
        while len(self._rounds) <= self._lag:
            version = max(0, crew.version + len(self._rounds) - self._lag)
            self._rounds.append([crew.collect(shard, version) for shard in range(self._shards)])
        fragments = self._rounds.popleft()
        reports = crew.learn(list(enumerate(fragments)), list(enumerate(self._rounds[0] if self._rounds else ())))
        crew.wait_for_actors(fragments, len(fragments))
        return crew.finish(reports)


@dataclass(frozen=True, eq=False)
class _Request:
    shard: int
    version: int
    fragment: Future


class ArrivalOrder:
    """A round is the first `shards` fragments to arrive, and an idle shard goes on with the newest weights.

    No fragment is dropped. One that would otherwise exceed the lag is waited for, and joins the round.
    """

    def __init__(self, crew: Crew, shards: int, lag: int) -> None:
        self._crew, self._shards, self._lag = crew, shards, lag
        self._idle = deque(range(shards))
        self._flying: dict[Future, _Request] = {}
        self._arrived: list[_Request] = []

    def run_round(self) -> Report:
        crew, version = self._crew, self._crew.version

        def due(request: _Request) -> bool:
            return request.version + self._lag <= version

        self._ask(version)
        while len(self._arrived) < self._shards or any(map(due, self._flying.values())):
            self._receive(crew.wait_for_actors(list(self._flying), 1))
            self._ask(version)
        size = max(self._shards, sum(map(due, self._arrived)))
        chosen = set(sorted(self._arrived, key=lambda request: not due(request))[:size])
        fragments = [(request.shard, request.fragment) for request in self._arrived if request in chosen]
        self._arrived = [request for request in self._arrived if request not in chosen]
        # With several learners, which of them will need a fragment is not known yet.
        later = [*self._arrived, *self._flying.values()] if crew.has_one_learner else []
        reports = crew.learn(fragments, [(request.shard, request.fragment) for request in later])
        self._ask(version)
        while (done := crew.runtime.wait([*reports, *self._flying], 1, None))[0] not in reports:
            self._receive(done)
            self._ask(version)
        return crew.finish(reports)

    def _ask(self, version: int) -> None:
        """Keeps up to two rounds in hand, or as many as `version` is still fresh enough for."""
        rounds = min(2, version + self._lag - self._crew.version + 1)
        while self._idle and len(self._flying) + len(self._arrived) < rounds * self._shards:
            shard = self._idle.popleft()
            fragment = self._crew.collect(shard, version)
            self._flying[fragment] = _Request(shard, version, fragment)

    def _receive(self, fragments: list[Future]) -> None:
        for fragment in fragments:
            self._arrived.append(self._flying.pop(fragment))
            self._idle.append(self._arrived[-1].shard)


ORDERS: dict[str, type[FixedOrder | ArrivalOrder]] = {"fixed": FixedOrder, "arrival": ArrivalOrder}
