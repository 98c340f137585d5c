"""The two rules for which fragments make a round, and which weights collect them."""

from collections import deque

from trouper.experience import Report
from trouper.training.requests import Request
from trouper.training.worker_group import WorkerGroup


class FixedOrder:
    """Round k is fragment k of every shard, in shard order, collected with version max(0, k - lag)."""

    def __init__(self, workers: WorkerGroup, shards: int, lag: int) -> None:
        self._workers, self._shards, self._lag = workers, shards, lag
        self._rounds: deque[list[Request]] = deque()  # asked for, and not yet learned from

    def run_round(self) -> Report:
        workers = self._workers
        while len(self._rounds) <= self._lag:
            version = max(0, workers.version + len(self._rounds) - self._lag)
            self._rounds.append(workers.collect(range(self._shards), version))
        requests, upcoming = self._rounds.popleft(), self._rounds[0] if self._rounds else []
        reports = workers.learn(requests, upcoming)
        # They are read now, so that the learner needn't wait for that later.
        workers.hosts.wait(upcoming, len(upcoming), unless=reports)
        return workers.finish(reports)


class ArrivalOrder:
    """A round is the first `shards` fragments to arrive, and an idle shard goes on with the newest weights.

    No fragment is dropped. One that would otherwise exceed the lag is waited for, and joins the round.
    """

    def __init__(self, workers: WorkerGroup, shards: int, lag: int) -> None:
        self._workers, self._shards, self._lag = workers, shards, lag
        self._idle = deque(range(shards))
        self._flying: list[Request] = []
        self._arrived: list[Request] = []

    def run_round(self) -> Report:
        workers, version = self._workers, self._workers.version

        def due(request: Request) -> bool:
            return request.version + self._lag <= version

        self._go_on(version)
        while len(self._arrived) < self._shards or any(map(due, self._flying)):
            workers.hosts.wait(self._flying, 1)
            self._go_on(version)
        size = max(self._shards, sum(map(due, self._arrived)))
        chosen = set(sorted(self._arrived, key=lambda request: not due(request))[:size])
        requests = [request for request in self._arrived if request in chosen]
        self._arrived = [request for request in self._arrived if request not in chosen]
        # With several learners, which of them will need a fragment is not known yet.
        reports = workers.learn(requests, [*self._arrived, *self._flying] if workers.has_one_learner else [])
        self._go_on(version)
        while workers.hosts.wait(self._flying, 1, unless=reports):
            self._go_on(version)
        return workers.finish(reports)

    def _go_on(self, version: int) -> None:
        """Keeps up to two rounds in hand, or as many as `version` is still fresh enough for."""
        for request in [request for request in self._flying if request.arrived]:
            self._flying.remove(request)
            self._arrived.append(request)
            self._idle.append(request.shard)
        rounds = min(2, version + self._lag - self._workers.version + 1)
        while self._idle and len(self._flying) + len(self._arrived) < rounds * self._shards:
            self._flying += self._workers.collect([self._idle.popleft()], version)


ORDERS: dict[str, type[FixedOrder | ArrivalOrder]] = {"fixed": FixedOrder, "arrival": ArrivalOrder}
