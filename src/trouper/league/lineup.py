"""What a league adds to each version of the weights, for the parameter server and the shards."""

import json
from dataclasses import asdict, dataclass

import numpy as np

from trouper.arrays import Array, Tree

KEY = "lineup"


@dataclass(frozen=True)
class Lineup:
    matches: list[tuple[str, str, float]]  # who learns from a game, its opponent, and the game's probability
    pool: list[str]  # the snapshots that the parameter server must keep

    @property
    def snapshots(self) -> list[str]:
        """Those that the matches need."""
        return [name for name in self.pool if any(name == away for _, away, _ in self.matches)]

    def as_arrays(self) -> Tree:
        return {KEY: np.frombuffer(json.dumps(asdict(self)).encode(), np.uint8)}

    @staticmethod
    def read(array: Array) -> "Lineup":
        return Lineup(**json.loads(array.tobytes()))


def is_snapshot(player: str) -> bool:
    return "@" in player
