"""Calling a kernel on tensors, in a way that a recording can repeat."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trouper.accel.kernels.compiler import Kernel
from trouper.arrays import Array
from trouper.devices.recording import Instruction, is_recording, record, unrecorded

SECONDS_PER_MULTIPLICATION = 2e-11  # in a matrix product
SECONDS_PER_ELEMENT = 2e-10  # in a loop over arrays

_wanted: ContextVar[set[int] | None] = ContextVar("wanted", default=None)


class KernelCall:
    """A kernel with its arguments. A tensor among them stands for its address."""

    def __init__(self, kernel: Kernel, *arguments: int | Tensor) -> None:
        self._kernel = kernel
        self.owners: object = arguments  # of the memory that it uses
        self._arguments = kernel.pack(*[own.data_ptr() if isinstance(own, Tensor) else own for own in arguments])

    @cached_property
    def table(self) -> Array:
        """The same call, as a table for the kernel `control.calls`."""
        return np.array([[self._kernel.address, np.frombuffer(self._arguments, np.uint8).ctypes.data, 0, 0]], np.int64)

    def __call__(self) -> None:
        self._kernel.call_packed(self._arguments)


def launch(kernel: Kernel, arguments: Sequence[int | Tensor], writes: Sequence[Tensor], multiplications: int) -> None:
    """Calls a kernel whose tensors are all contiguous. Those that it `writes` must be new, since nothing undoes it."""
    tensors = [own for own in arguments if isinstance(own, Tensor)]
    if not is_recording():
        KernelCall(kernel, *arguments)()
        return
    with unrecorded():
        call, reads = KernelCall(kernel, *arguments), [tensor.detach() for tensor in tensors]
        written = [tensor.detach() for tensor in writes]
    call()
    record(Instruction(call, reads, written, multiplications * SECONDS_PER_MULTIPLICATION))


def suits_kernels(*tensors: Tensor) -> bool:
    """Whether kernels can stand in for torch's layers here. That follows from the job alone, so results repeat."""
    if torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active() or torch.get_num_threads() > 1:
        return False
    return all(own.is_cpu and own.dtype == torch.float32 and math.prod(own.shape) for own in tensors)


@contextmanager
def differentiating(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Tells the kernels' backward passes which parameters are asked for, so that they can skip the others."""
    token = _wanted.set(set(map(id, parameters)))
    try:
        yield
    finally:
        _wanted.reset(token)


def are_wanted(parameters: Sequence[Tensor]) -> bool:
    wanted = _wanted.get()
    return any(own.requires_grad and (wanted is None or id(own) in wanted or not own.is_leaf) for own in parameters)
