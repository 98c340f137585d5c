"""Which shards to move when a run can have more CPUs, or must make do with fewer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from trouper.runtime.base import Node


@dataclass(frozen=True)
class Seat:
    """An actor or a learner."""

    node: str
    reserved: bool  # whether its node's free CPUs allow for it
    shards: tuple[int, ...] = ()  # those that can move
    host: int = field(default=-1, compare=False)  # its number, once it has started


def moves(seats: Sequence[Seat], nodes: Sequence[Node], more_actors: int) -> list[Seat]:
    """New actors, with the shards that each takes over. They relieve crowded nodes first, and then full actors."""
    room = {node.id: _room(node, seats) for node in nodes}
    staying, new = list(seats), list[Seat]()
    while room and room[node := max(room, key=room.__getitem__)] >= 1:
        crowded = [seat for seat in staying if seat.shards and room.get(seat.node, 0) < 0]
        if crowded:
            staying.remove(seat := min(crowded, key=lambda seat: room[seat.node]))
            room[seat.node] += 1
            new.append(Seat(node, True, seat.shards))
        elif more_actors > 0 and any(len(seat.shards) > 1 for seat in (*staying, *new)):
            more_actors -= 1
            new.append(Seat(node, True, _skim(staying, new)))
        else:
            break
        room[node] -= 1
    return new


def merges(seats: Sequence[Seat], fewer_actors: int, leaving: Collection[str] = ()) -> dict[int, int]:
    """Gives the new host of each shard that moves. Actors on `leaving` nodes end, and those with the fewest shards."""
    staying = sorted((s for s in seats if s.shards and s.node not in leaving), key=lambda seat: -len(seat.shards))
    loads = {seat.host: len(seat.shards) for seat in staying[: max(1, len(staying) - max(0, fewer_actors))]}
    destinations = {}
    for shard in (shard for seat in seats if loads and seat.host not in loads for shard in seat.shards):
        destinations[shard] = host = min(loads, key=loads.__getitem__)
        loads[host] += 1
    return destinations


def _room(node: Node, seats: Sequence[Seat]) -> float:
    """For this run's workers, each of which could use a whole CPU."""
    here = [seat for seat in seats if seat.node == node.id]
    return min(node.cpus - len(here), node.free_cpus - sum(not seat.reserved for seat in here))


def _skim(*groups: list[Seat]) -> tuple[int, ...]:
    """Takes shards from the fullest seats, for as long as that evens them out."""
    taken: list[int] = []
    while True:
        places = ((group, i) for group in groups for i in range(len(group)))
        group, i = max(places, key=lambda place: len(place[0][place[1]].shards))
        if len(shards := group[i].shards) <= len(taken) + 1:
            return tuple(sorted(taken))
        taken.append(shards[-1])
        group[i] = replace(group[i], shards=shards[:-1])
