"""Replaying the operators that have kernels of their own: Adam's step, dot products, and picking from rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trouper.accel.calls import SECONDS_PER_ELEMENT, KernelCall
from trouper.accel.kernels import adam, indexing
from trouper.accel.kernels import loops as loop_kernels
from trouper.accel.kernels.compiler import Kernel, this_cpu
from trouper.accel.loops import Loops, Operand, Unsupported
from trouper.devices.recording import Instruction

_LEAST_SPLIT = 2**15  # parameters, from which a step is done in two halves that two threads can share
_SECONDS_PER_PICK = 2e-9


def fused_adam(loops: Loops, *arguments: Any) -> None:
    """It takes the arguments of `torch._fused_adam_`, with one flat array of parameters."""
    *lists, _, counts, lr, beta1, beta2, weight_decay, epsilon, amsgrad, maximize, divisor, skip = arguments
    if len(counts) != 1 or weight_decay or amsgrad or maximize:
        raise Unsupported
    arrays = [own[0] for own in lists]
    numbers = [_scalar(own, usual) for own, usual in ((counts[0], 0), (lr, 0), (divisor, 1), (skip, 0))]
    size = _flat_size(arrays, adam.STEP)
    logarithms = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    constants = torch.tensor([1 - beta1, 1 - beta2, *logarithms, epsilon], dtype=torch.float32)
    half = size // (2 * adam.STEP) * adam.STEP
    for start, stop in [(0, half), (half, size)] if size >= _LEAST_SPLIT else [(0, size)]:
        parts = [array.view(-1)[start:stop] for array in arrays]
        call = KernelCall(adam.adam(this_cpu()), stop - start, *parts, *numbers, constants)
        seconds = 4 * (stop - start) * SECONDS_PER_ELEMENT
        loops.instructions.append(Instruction(call, [*parts, *numbers], parts, seconds))


def dot(loops: Loops, out: Tensor, first: Tensor, second: Tensor) -> None:
    try:
        size = _flat_size([first, second], loop_kernels.DOT_STEP)
    except Unsupported:
        loops.reduce(out, "add", loops.new(first, "mul", first, second), None)
        return
    call = KernelCall(loop_kernels.dot(this_cpu()), size, out, first, second)
    loops.instructions.append(Instruction(call, [first, second], [out], size * SECONDS_PER_ELEMENT))


def gather(loops: Loops, out: Tensor, matrix: Tensor, dim: int, indices: Tensor, *options: bool) -> None:
    _pick(loops, indexing.gather(this_cpu()), matrix, dim, indices, out, written=out)


def scatter_add(loops: Loops, out: Tensor, matrix: Tensor, dim: int, indices: Tensor, added: Tensor) -> None:
    loops.map(out, "copy", matrix)
    _pick(loops, indexing.scatter_add(this_cpu()), out, dim, indices, added, written=out)


def argmax(loops: Loops, out: Tensor, matrix: Tensor, dim: int | None, keepdim: bool) -> None:
    _require_rows(matrix, dim)
    call = KernelCall(indexing.argmax(this_cpu()), *matrix.shape, *matrix.stride(), matrix, out)
    loops.instructions.append(Instruction(call, [matrix], [out], matrix.numel() * _SECONDS_PER_PICK))


def _pick(
    loops: Loops, kernel: Kernel, matrix: Tensor, dim: int, indices: Tensor, vector: Tensor, written: Tensor
) -> None:
    if dim in (0, -2) and matrix.dim() == 2:
        matrix, dim, indices, vector = matrix.t(), 1, indices.t(), vector.t()
    _require_rows(matrix, dim)
    if indices.shape != (len(matrix), 1) or indices.dtype != torch.int64:
        raise Unsupported
    fault = np.zeros(1, np.int64)

    def check() -> None:
        if fault[0]:
            fault[0] = 0
            raise RuntimeError(f"an index of gather or scatter_add is out of bounds for size {matrix.shape[1]}")

    steps = *matrix.stride(), indices.stride(0), vector.stride(0)
    call = KernelCall(kernel, *matrix.shape, *steps, matrix, indices, vector, fault.ctypes.data)
    seconds = len(matrix) * _SECONDS_PER_PICK
    loops.instructions.append(Instruction(call, [matrix, indices, vector], [written], seconds, check=check))


def _require_rows(matrix: Tensor, dim: int | None) -> None:
    if matrix.dim() != 2 or dim not in (1, -1) or matrix.dtype != torch.float32:
        raise Unsupported


def _flat_size(arrays: Sequence[Tensor], step: int) -> int:
    size = arrays[0].numel()
    if size % step or not all(x.dtype == torch.float32 and x.is_contiguous() and x.numel() == size for x in arrays):
        raise Unsupported
    return size


def _scalar(value: Operand | None, usual: float) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(usual if value is None else value, dtype=torch.float32)
    if value.dtype != torch.float32:
        raise Unsupported
    return value
