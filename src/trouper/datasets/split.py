"""Splitting datasets' steps among a job's envs, whose rows of the replay buffer they fill."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from trouper.arrays import Array
from trouper.datasets.reading import Dataset

_BYTES_IN_A_ROUND = 4 * 2**20


@dataclass(frozen=True)
class DatasetSplit:
    """The episodes lie end to end, and each env takes an equal stretch. One that ends in mid-episode is truncated."""

    datasets: tuple[Dataset, ...]
    episodes: Array  # [E, 2]: each one's dataset, and its index there
    starts: Array  # [E + 1], among all the steps
    stretches: tuple[range, ...]
    length: int  # of a fragment
    rounds: int  # until all are in the replay
    online: bool  # whether the envs are stepped after that

    @staticmethod
    def among(datasets: Sequence[Dataset], envs: int, observation_bytes: int, online: bool) -> "DatasetSplit":
        found = [(d, i, steps) for d, own in enumerate(datasets) for i, steps in enumerate(own.lengths) if steps]
        starts = np.array(list(accumulate((steps for *_, steps in found), initial=0)))
        total = int(starts[-1])
        longest = math.ceil(total / envs)
        length = max(1, min(longest, _BYTES_IN_A_ROUND // (envs * (observation_bytes + 64))))
        stretches = tuple(range(*ends) for ends in pairwise(total * i // envs for i in range(envs + 1)))
        episodes = np.array([where for *where, _ in found])
        return DatasetSplit(tuple(datasets), episodes, starts, stretches, length, math.ceil(longest / length), online)

    @property
    def steps(self) -> int:
        return int(self.starts[-1])

    def rows(self, depth: int) -> int:
        """That a replay needs, where an observation is a stack of this many frames."""
        ends = np.searchsorted(self.starts, [[own.start, own.stop] for own in self.stretches])
        most = max(
            len(own) + depth * int(last - first + 2) for own, (first, last) in zip(self.stretches, ends, strict=True)
        )
        return most * len(self.stretches)

    def of(self, first: int, count: int) -> "DatasetSplit":
        """One shard's."""
        return replace(self, stretches=self.stretches[first : first + count])
