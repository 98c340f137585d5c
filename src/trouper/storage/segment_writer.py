"""Saving the replay beside training, so that a checkpoint has little left to write."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from trouper.arrays import Tree
from trouper.storage.checkpoints import Checkpoints

MOST_WAITING = 2  # segments. Past this, training waits for the disk.


class SegmentWriter:
    """Its methods raise the `OSError` of any earlier write."""

    def __init__(self, checkpoints: Checkpoints, names: list[list[str]]) -> None:
        """`names` are each replay shard's segments so far, oldest first."""
        self._checkpoints, self._names = checkpoints, [list(own) for own in names]
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[Future[None]] = deque()

    def add(self, shard: int, segment: Tree, in_use: int) -> None:
        """The shard now needs only its newest `in_use` segments, this one among them."""
        self._wait(MOST_WAITING - 1)
        self._waiting.append(self._thread.submit(self._write, shard, segment, in_use))

    def names(self, in_use: list[int]) -> list[list[str]]:
        """Each shard's newest segments, once they are all on the disk."""
        self._wait(0)
        return [own[len(own) - count :] for own, count in zip(self._names, in_use, strict=True)]

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _wait(self, most: int) -> None:
        while len(self._waiting) > most:
            self._waiting.popleft().result()

    def _write(self, shard: int, segment: Tree, in_use: int) -> None:
        self._names[shard] = [*self._names[shard], self._checkpoints.segments.write(segment)][-in_use:]
        self._checkpoints.sweep_segments(self._names)
