"""Replaying a recording on the memory that it used, which is a CPU's counterpart of a CUDA graph."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import groupby
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trouper.accel.calls import KernelCall
from trouper.accel.kernels import loops
from trouper.accel.kernels.compiler import this_cpu
from trouper.accel.lowering import lower
from trouper.accel.scheduling import Thread, two_threads
from trouper.devices.recording import Instruction, Operation

Step = Callable[[], object]


class _OtherThreadFailed(Exception):
    pass


class Program:
    """A recorded function from tensors to tensors. Neighbouring kernels run in one call, with no Python between."""

    def __init__(
        self, steps: Sequence[Operation | Instruction], inputs: list[Tensor], outputs: list[Tensor], threads: int
    ) -> None:
        instructions = [each for step in steps for each in (lower(step) if isinstance(step, Operation) else [step])]
        written = {_storage(tensor): tensor.untyped_storage().nbytes() for own in instructions for tensor in own.writes}
        self.bytes = sum(written.values())
        self._inputs, self._outputs = inputs, outputs
        self._signals: list[SimpleQueue[bool]] = []  # to each thread
        plan = two_threads(instructions) if threads > 1 else None
        self._threads = [
            self._steps_of(thread, side, instructions)
            for side, thread in enumerate(plan or [Thread(list(range(len(instructions))))])
        ]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if inputs:
            torch._foreach_copy_(self._inputs, inputs)
        if len(self._threads) == 1:
            for step in self._threads[0]:
                step()
        else:
            self._run_both()
        return [output.clone() for output in self._outputs]

    def _run_both(self) -> None:
        self._signals = [SimpleQueue(), SimpleQueue()]
        second = _helper().submit(self._run, 1)
        try:
            self._run(0)
        finally:
            second.result()

    def _run(self, side: int) -> None:
        try:
            for step in self._threads[side]:
                step()
        except _OtherThreadFailed:
            pass  # That one raises its own error.
        except BaseException:
            self._signals[1 - side].put(False)
            raise

    def _wait(self, side: int) -> None:
        if not self._signals[side].get():
            raise _OtherThreadFailed

    def _signal(self, side: int) -> None:
        self._signals[1 - side].put(True)

    def _steps_of(self, thread: Thread, side: int, instructions: Sequence[Instruction]) -> list[Step]:
        steps: list[Step] = []
        for index in thread.order:
            if index in thread.waits_before:
                steps.append(partial(self._wait, side))
            steps.append(instructions[index].run)
            if index in thread.signals_after:
                steps.append(partial(self._signal, side))
        joined: list[Step] = []
        for are_kernels, group in groupby(steps, lambda step: isinstance(step, KernelCall)):
            run: list[Any] = list(group)
            joined += [_KernelSequence(run)] if are_kernels else run
        return joined


class _KernelSequence:
    def __init__(self, calls: list[KernelCall]) -> None:
        self._calls = calls  # which own the arguments
        places = [(call.kernel.address, ctypes.cast(call.arguments, ctypes.c_void_p).value) for call in calls]  # type: ignore[arg-type]
        self._table = np.array(places, np.int64)
        self._call = KernelCall(loops.sequence(this_cpu()), len(calls), self._table.ctypes.data)

    def __call__(self) -> None:
        self._call()


@cache
def _helper() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
