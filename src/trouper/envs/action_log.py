"""The actions that a shard must repeat to rebuild its envs."""

import numpy as np

from trouper.arrays import Array

MOST_STEPS = 100_000
MOST_BYTES = 64 * 2**20


class ActionLog:
    """The latest batches of actions. Rows are never overwritten, so a snapshot is a view and costs nothing."""

    def __init__(self, rows: Array | None = None) -> None:
        self._rows = np.empty(0) if rows is None else np.array(rows)
        self._end = len(self._rows)

    @property
    def limit(self) -> int:
        """The longest history that is kept."""
        return min(MOST_STEPS, MOST_BYTES // self._rows[0].nbytes) if len(self._rows) else MOST_STEPS

    def append(self, actions: Array, needed: int) -> None:
        """Adds a row. Only the `needed` rows before it, up to the limit, are sure to stay."""
        if self._end == len(self._rows):
            kept = self.latest(min(needed, self.limit))
            self._rows = np.empty((2 * len(kept) + 64, *actions.shape), actions.dtype)
            self._end = len(kept)
            if self._end:
                self._rows[: self._end] = kept
        self._rows[self._end] = actions
        self._end += 1

    def latest(self, steps: int) -> Array:
        return self._rows[max(0, self._end - steps) : self._end]
