"""Drawing rows in proportion to their priorities."""

import numpy as np

from trouper.arrays import Array

_BLOCK = 16  # float32s in a cache line
BYTES_PER_ROW = 4 + 17 / _BLOCK
LEAST_ERROR = 1e-6  # so that a step with no error can still be sampled


def choose(totals: Array, uniforms: Array) -> Array:
    """Indices in proportion to the weights whose running sums are `totals`. A weight of 0 is never chosen."""
    indices: Array = np.searchsorted(totals, uniforms * totals[-1], side="right")
    return indices


class Priorities:
    """A row of priority 0 is not sampled. Uniform sampling gives every other row 1.

    Sums are always made anew from the rows, so they can't drift, and a resume gets the same ones.
    """

    def __init__(self, rows: int) -> None:
        self._blocks = np.zeros((-(-rows // _BLOCK), _BLOCK), np.float32)
        self.values = self._blocks.reshape(-1)[:rows]  # change them by `set`
        self._sums = np.zeros(len(self._blocks))
        self._counts = np.zeros(len(self._blocks), np.uint8)
        self._totals: Array | None = None

    @property
    def count(self) -> int:
        return int(self._counts.sum())

    @property
    def mass(self) -> float:
        return float(self._running_totals()[-1])

    def set(self, rows: Array, priorities: Array | float) -> None:
        """Where a row is given twice, the last counts."""
        self.values[rows] = priorities
        touched = rows // _BLOCK
        blocks = self._blocks.take(touched, 0)
        self._sums[touched] = blocks.astype(np.float64).sum(1)
        self._counts[touched] = np.count_nonzero(blocks, 1)
        self._totals = None

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        """Independent draws, with replacement: first of a block, then of a row in it."""
        blocks = choose(self._running_totals(), generator.random(count))
        totals = self._blocks.take(blocks, 0).T.astype(np.float64, order="C")
        for i in range(1, _BLOCK):  # several times quicker than `cumsum` along so short an axis
            totals[i] += totals[i - 1]
        rows: Array = blocks * _BLOCK + (totals <= generator.random(count) * totals[-1]).sum(0, np.uint8)
        return rows

    def _running_totals(self) -> Array:
        if self._totals is None:
            self._totals = np.cumsum(self._sums)
        return self._totals
