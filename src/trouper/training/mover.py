"""Moving shards between actors beside training: onto spare CPUs, onto fewer actors, and off a node that is leaving."""

import logging
import time
from collections.abc import Callable, Collection
from functools import partial

from trouper.errors import RunError
from trouper.rollout.actor import Actor
from trouper.runtime.base import Runtime, Worker
from trouper.training.hosts import Hosts
from trouper.training.spreading import Seat, merges, moves

log = logging.getLogger(__name__)

_LOOK_SECONDS, _SECONDS_TO_START = 3, 120


class Mover:
    def __init__(self, hosts: Hosts, runtime: Runtime, most_actors: int) -> None:
        self._hosts, self._runtime, self._most_actors = hosts, runtime, most_actors
        self._starting: dict[Worker[Actor], Seat] = {}
        self._shunned: set[str] = set()  # nodes on which a move has failed
        self._since, self._last_most = time.monotonic(), most_actors
        self.unmovable = ""  # why a move would change the result, once one has been tried

    def between_rounds(self, allowed_actors: int) -> None:
        hosts, most = self._hosts, min(self._most_actors, allowed_actors)
        is_lower, self._last_most = most < self._last_most, most
        is_due = time.monotonic() - self._since > _LOOK_SECONDS
        if is_lower or (is_due and hosts.actors > most and not self._starting):
            self._merge(hosts.actors - most)
        elif self._starting:
            self._hand_over()
        elif is_due and not self.unmovable:
            nodes = [node for node in self._runtime.nodes() if node.id not in self._shunned]
            wanted = moves(hosts.seats(), nodes, most - hosts.actors)
            self._starting = {hosts.recruit(seat.node): seat for seat in wanted}
            self._since = time.monotonic()

    def evacuate(self, nodes: Collection[str]) -> None:
        """Hands the shards on these nodes to actors elsewhere, if there are any. New actors may follow later."""
        self._merge(0, nodes)

    def _merge(self, fewer_actors: int, leaving: Collection[str] = ()) -> None:
        self._dismiss_new_actors()
        if not self.unmovable and (destinations := merges(self._hosts.seats(), fewer_actors, leaving)):
            self._try(partial(self._hosts.merge, destinations))

    def _hand_over(self) -> None:
        """Another job may have taken a CPU first, and then its actor never starts."""
        up = self._runtime.wait([worker.ready for worker in self._starting], len(self._starting), 0)
        if len(up) < len(self._starting) and time.monotonic() - self._since < _SECONDS_TO_START:
            return
        for worker, seat in list(self._starting.items()):
            if self.unmovable or worker.ready not in up:
                continue
            if self._try(partial(self._hosts.move, seat.shards, worker)):
                del self._starting[worker]
            else:
                self._shunned.add(seat.node)
        self._dismiss_new_actors()

    def _dismiss_new_actors(self) -> None:
        self._runtime.stop(list(self._starting))
        self._starting, self._since = {}, time.monotonic()

    def _try(self, move: Callable[[], str]) -> bool:
        """Says whether the shards have moved."""
        try:
            self.unmovable = move()
        except RunError as error:
            log.warning(f"shards stay where they are, since another actor could not build them: {error}")
            return False
        if self.unmovable:
            log.warning(f"shards stay where they are, since a move would change the result: {self.unmovable}")
        return not self.unmovable
