"""Starting actors on a cluster's spare CPUs beside training, and handing them shards once they are up."""

import logging
import time

from trouper.errors import RunError
from trouper.rollout.actor import Actor
from trouper.runtime.base import Runtime, Worker
from trouper.training.hosts import Hosts
from trouper.training.spreading import Seat, moves

log = logging.getLogger(__name__)

_LOOK_SECONDS, _SECONDS_TO_START = 3, 120


class Mover:
    def __init__(self, hosts: Hosts, runtime: Runtime, most_actors: int) -> None:
        self._hosts, self._runtime, self._most_actors = hosts, runtime, most_actors
        self._starting: dict[Worker[Actor], Seat] = {}
        self._shunned: set[str] = set()  # nodes on which a move has failed
        self._since, self._given_up = time.monotonic(), False

    def between_rounds(self) -> None:
        if self._starting:
            self._hand_over()
        elif not self._given_up and time.monotonic() - self._since > _LOOK_SECONDS:
            nodes = [node for node in self._runtime.nodes() if node.id not in self._shunned]
            wanted = moves(self._hosts.seats(), nodes, self._most_actors - self._hosts.actors)
            self._starting = {self._hosts.recruit(seat.node): seat for seat in wanted}
            self._since = time.monotonic()

    def _hand_over(self) -> None:
        """Another job may have taken a CPU first, and then its actor never starts."""
        up = self._runtime.wait([worker.ready for worker in self._starting], len(self._starting), 0)
        if len(up) < len(self._starting) and time.monotonic() - self._since < _SECONDS_TO_START:
            return
        for worker, seat in self._starting.items():
            if self._given_up or worker.ready not in up or not self._move(worker, seat):
                self._runtime.stop([worker])
        self._starting, self._since = {}, time.monotonic()

    def _move(self, worker: Worker[Actor], seat: Seat) -> bool:
        try:
            reason = self._hosts.move(seat.shards, worker)
        except RunError as error:
            log.warning(f"shards stay where they are, since they could not be built on another node: {error}")
            self._shunned.add(seat.node)
            return False
        if reason:
            log.warning(f"shards stay where they are, since a move would change the result: {reason}")
            self._given_up = True
        return not reason
