"""Turning an elementwise formula or a reduction over tensors into calls of the loop kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trouper.accel.calls import SECONDS_PER_ELEMENT, KernelCall
from trouper.accel.kernels import loops
from trouper.accel.kernels.compiler import Kernel, this_cpu
from trouper.devices.recording import Instruction

_KINDS = {torch.float32: loops.FLOAT, torch.bool: 8, torch.uint8: 8, torch.int32: 32, torch.int64: 64}
_MOST_COUNTED = 2**24  # flags, whose sum is still exact in float32

Operand = Tensor | float


class Unsupported(Exception):
    """No kernel fits these dtypes or shapes, so torch must do the operation."""


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each array, with the result first


class Loops:
    """The instructions for one operation, as they are written. All arithmetic is in float32."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def map(self, out: Tensor, formula: str, *operands: Operand) -> Tensor:
        """Sets `out` to the formula of the operands, which are broadcast to its shape."""
        inputs = [own if isinstance(own, Tensor) else _number(own) for own in operands]
        # A comparison of whole numbers would be inexact in float32, and would not wrap around.
        compares_wholes = out.dtype == torch.bool and any(
            own.dtype not in (torch.float32, torch.bool) for own in inputs
        )
        if out.dtype not in (torch.float32, torch.bool) or compares_wholes:
            raise Unsupported
        arrays = [out, *(own.expand(out.shape) for own in inputs)]
        self._add(loops.elementwise(formula, tuple(map(_kind, arrays)), this_cpu()), arrays, _axes(arrays))
        return out

    def new(self, like: Tensor, formula: str, *operands: Operand) -> Tensor:
        return self.map(torch.empty_like(like, dtype=torch.float32), formula, *operands)

    def reduce(self, out: Tensor, formula: str, source: Tensor, dims: Sequence[int] | None) -> Tensor:
        """Sets `out`, which may have kept the reduced axes or not. No `dims` means all of them."""
        if (out.dtype, source.dtype, formula) == (torch.int64, torch.bool, "add") and source.numel() <= _MOST_COUNTED:
            arrays = [out, self.reduce(torch.empty(out.shape, dtype=torch.float32), formula, source, dims)]
            self._add(loops.elementwise("copy", tuple(map(_kind, arrays)), this_cpu()), arrays, _axes(arrays))
            return out
        if out.dtype != torch.float32 or not source.dim():
            raise Unsupported
        reduced = {dim % source.dim() for dim in dims or range(source.dim())}
        self.map(out, "copy", loops.REDUCTIONS[formula][1])
        spread = out.view([1 if dim in reduced else size for dim, size in enumerate(source.shape)]).expand(source.shape)
        axes = _axes([spread, source])
        if axes[-1].strides[0] == 0:
            self._add(loops.reduction(formula, _kind(source), this_cpu()), [spread, source], axes)
        else:
            self.map(spread, formula, spread, source)
        return out

    def reduced(self, formula: str, source: Tensor, dim: int) -> Tensor:
        """Gives a new tensor that keeps the reduced axis."""
        if not source.dim():
            raise Unsupported
        return self.reduce(torch.empty(source.narrow(dim, 0, 1).shape, dtype=torch.float32), formula, source, [dim])

    def _add(self, kernel: Kernel, arrays: list[Tensor], axes: list[_Axis]) -> None:
        if not (count := math.prod(axis.size for axis in axes)):
            return
        last = axes[-1]
        vectorised = last.size - last.size % this_cpu().lanes if _is_dense(last) else 0
        arguments: list[int | Tensor] = [*(axis.size for axis in axes), vectorised]
        for place, array in enumerate(arrays):
            arguments += [array, *(axis.strides[place] for axis in axes)]
        call = KernelCall(kernel, *arguments)
        self.instructions.append(Instruction(call, arrays[1:], arrays[:1], count * SECONDS_PER_ELEMENT))


def _number(value: float) -> Tensor:
    if not isinstance(value, int | float):
        raise Unsupported
    return torch.tensor(float(value), dtype=torch.float32)


def _kind(tensor: Tensor) -> int:
    if tensor.dtype not in _KINDS:
        raise Unsupported
    return _KINDS[tensor.dtype]


def _is_dense(axis: _Axis) -> bool:
    return max(axis.strides) <= 1


def _axes(arrays: list[Tensor]) -> list[_Axis]:
    """Gives the loops over arrays of one shape, with the innermost last. It joins axes that follow each other."""
    found = [_Axis(size, tuple(own.stride(dim) for own in arrays)) for dim, size in enumerate(arrays[0].shape)]
    axes: list[_Axis] = []
    for axis in sorted((axis for axis in found if axis.size != 1), key=lambda axis: axis.strides):
        if axes and axis.strides == tuple(stride * axes[-1].size for stride in axes[-1].strides):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        else:
            axes.append(axis)
    if len(axes) > loops.AXES:
        raise Unsupported
    axes += [_Axis(1, (0,) * len(arrays))] * (loops.AXES - len(axes))
    # A long axis that can be read a vector at a time is best inside, and otherwise the longest.
    return sorted(axes, key=lambda axis: (_is_dense(axis) and axis.size >= this_cpu().lanes, axis.size))
