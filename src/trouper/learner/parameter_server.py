"""The parameter server."""

import copy
from dataclasses import replace

import numpy as np

from trouper.agents import prefix
from trouper.arrays import State, Tree, mapped
from trouper.league.lineup import KEY, Lineup, is_snapshot
from trouper.weights import Weights


class ParameterServer:
    """Holds every version that a fragment may still be collected with, and a league's pool of snapshots."""

    def __init__(self, lag: int, league: bool) -> None:
        self._keep, self._league = lag + 1, league
        self._versions: list[Weights] = []
        self._pool: dict[str, Tree] = {}

    def publish(self, weights: Weights) -> Weights:
        """Takes the next version and broadcasts it.

        Every actor is handed the same reference to the result, so Ray copies it to each node once.
        """
        # A view would pin Ray's object store.
        weights = replace(weights, probes=copy.deepcopy(weights.probes))
        own = self._with_opponents(weights) if self._league else replace(weights, data=weights.data.copy())
        self._versions = [*self._versions, own][-self._keep :]
        return own

    def pool(self) -> State:
        return self._pool

    def load_pool(self, pool: State) -> None:
        self._pool = mapped(np.array, pool)

    def _with_opponents(self, weights: Weights) -> Weights:
        """Keeps the snapshots that a version brings, and gives it those that its lineup needs."""
        lineup, arrays = Lineup.read(weights.array(KEY)), weights.unpack()
        brought = {player for name in arrays if is_snapshot(player := name.partition("/")[0])}
        pool = self._pool | {player: weights.part(prefix(player)).unpack() for player in brought}
        self._pool = {player: pool[player] for player in lineup.pool if player in pool}
        arrays = {name: array for name, array in arrays.items() if name.partition("/")[0] not in brought}
        opponents = {
            prefix(player) + name: array for player in lineup.snapshots for name, array in pool[player].items()
        }
        return Weights.pack(weights.version, arrays | opponents, weights.probes)

    def versions(self) -> list[Weights]:
        """Oldest first."""
        return self._versions

    def close(self) -> None:
        self._versions = []
