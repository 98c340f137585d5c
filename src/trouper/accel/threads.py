"""Running steps on this thread and a second one. Kernels that follow each other are one call, without the GIL."""

import ctypes
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch

from trouper.accel.calls import KernelCall
from trouper.accel.kernels import control
from trouper.accel.kernels.compiler import this_cpu
from trouper.arrays import Array

Step = Callable[[], object]

# Python's own locks work without the GIL, on every system.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


class Signals:
    """Pairs of kernel calls, of which one waits for the other. Each signal must be awaited before it is given again."""

    def __init__(self) -> None:
        self._locks: list[int] = []
        self.abandoned = np.zeros(1, np.int64)  # Once it is set, no call waits.
        weakref.finalize(self, _free_all, self._locks).atexit = False

    def new(self) -> tuple[KernelCall, KernelCall]:
        """Gives the call that signals, and the one that waits."""
        self._locks.append(lock := _new_lock())
        _acquire(lock, 0)
        acquire, release = ctypes.pythonapi.PyThread_acquire_lock_timed, ctypes.pythonapi.PyThread_release_lock
        signal = _one_call([np.array([[address_of(release), lock, 0, 0]], np.int64)])
        return signal, KernelCall(control.wait(this_cpu()), address_of(acquire), lock, self.abandoned.ctypes.data)

    def reset(self) -> None:
        for lock in self._locks:
            _acquire(lock, 0)
        self.abandoned[0] = 0


def joined(steps: Iterable[Step | Array]) -> list[Step]:
    """Makes one step of each run of kernel calls. An array is a table of calls, as `control.calls` takes it."""
    found: list[Step] = []
    for are_native, group in groupby(steps, lambda step: isinstance(step, KernelCall | np.ndarray)):
        run: list[Any] = list(group)
        found += [_one_call(run)] if are_native else run
    return found


def _one_call(parts: Sequence[KernelCall | Array]) -> KernelCall:
    table = np.concatenate([part.table if isinstance(part, KernelCall) else part for part in parts])
    call = KernelCall(control.calls(this_cpu()), len(table), table.ctypes.data)
    call.owners = table, parts
    return call


def run_on_two(first: Sequence[Step], second: Sequence[Step], signals: Collection[Signals]) -> None:
    """The first thread's steps must end with a wait for the second's. If either fails, the other stops waiting."""
    if any(own.abandoned[0] for own in signals):
        raise RuntimeError("an earlier call of this compiled function failed on one of its two threads")
    try:
        helper = _helper().submit(_run, second, signals)
        for step in first:
            step()
        if any(own.abandoned[0] for own in signals):
            helper.result()
    except BaseException:
        _abandon(signals)
        _helper().submit(int).result()  # which waits until the second thread is idle
        for own in signals:
            own.reset()
        raise


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _run(steps: Sequence[Step], signals: Collection[Signals]) -> None:
    try:
        for step in steps:
            step()
    except BaseException:
        _abandon(signals)
        raise


def _abandon(signals: Collection[Signals]) -> None:
    for own in signals:
        own.abandoned[0] = 1


def _free_all(locks: list[int]) -> None:
    for lock in locks:
        _free_lock(lock)


@cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
