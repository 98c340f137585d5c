"""Keeping the processes that run users' code from taking the memory that their server needs."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trouper.machine import usable_memory
from trouper.units import format_bytes

_PAUSE_SECONDS = 0.5
_MOST_SHARE = 0.9  # of the machine's or container's memory, for all of them together
_FIRST_TO_DIE, _LAST_TO_DIE = 1000, -900  # values of Linux's oom_score_adj


@dataclass
class Watched:
    """A process and all below it."""

    pid: int
    excess: str = ""  # how it went over its own limit, if it was ended for that
    crowding: str = ""  # the same for the limit on all of them together


class MemoryLimit:
    """It looks twice a second. Should a process be quicker than that, the kernel picks it before the server."""

    def __init__(self, most_bytes: int | None) -> None:
        self._total = int(_MOST_SHARE * usable_memory())
        self.most_bytes = most_bytes or self._total  # for each
        self._watched: dict[int, Watched] = {}

    def start(self) -> None:
        _adjust_score("self", _LAST_TO_DIE)
        threading.Thread(target=self._run, name="memory-limit", daemon=True).start()

    @contextmanager
    def watching(self, pid: int) -> Iterator[Watched]:
        _adjust_score(pid, _FIRST_TO_DIE)
        self._watched[pid] = Watched(pid)
        try:
            yield self._watched[pid]
        finally:
            del self._watched[pid]

    def _run(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            if watched := list(self._watched.values()):
                self._check(watched)

    def _check(self, watched: list[Watched]) -> None:
        trees = _trees([own.pid for own in watched])
        sizes = [_size(tree, is_exact=False) for tree in trees]
        if max(sizes) <= self.most_bytes and sum(sizes) <= self._total:
            return
        sizes = [_size(tree, is_exact=True) for tree in trees]
        size = max(sizes)
        largest, tree = watched[sizes.index(size)], trees[sizes.index(size)]
        if size > self.most_bytes:
            largest.excess = (
                f"used too much memory ({format_bytes(size)}), and the limit is {format_bytes(self.most_bytes)}; make "
                "the job smaller, or have --runner-memory raised"
            )
        elif sum(sizes) > self._total:
            largest.crowding = (
                f"was ended, because the server's memory was full, and its {format_bytes(size)} was the most"
            )
        else:
            return
        with suppress(psutil.Error, IndexError):  # The others end with it, and an embedded Ray removes its files first.
            tree[0].kill()


def _trees(roots: list[int]) -> list[list[psutil.Process]]:
    """Gives each with its descendants, from one look at all processes."""
    by_pid, children = {}, defaultdict[int, list[psutil.Process]](list)
    for process in psutil.process_iter(["ppid"]):
        by_pid[process.pid] = process
        children[process.info["ppid"]].append(process)
    trees = [[by_pid[root]] if root in by_pid else [] for root in roots]
    for tree in trees:
        for process in tree:  # which grows meanwhile
            tree += children[process.pid]
    return trees


def _size(processes: list[psutil.Process], is_exact: bool) -> int:
    """The quick count takes each shared page once for each process. The exact one splits it between them."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_full_info() if is_exact else process.memory_info()
            total += getattr(memory, "pss", memory.rss)
    return total


def _adjust_score(pid: int | str, score: int) -> None:
    with suppress(OSError):  # Only Linux has it, and lowering it takes a privilege.
        Path(f"/proc/{pid}/oom_score_adj").write_text(str(score))
