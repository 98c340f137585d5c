"""Many small operations on each row as one kernel. On a CPU, torch takes longer to dispatch them than to do them."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from trouper.kernels.code import this_cpu
from trouper.kernels.rows import Layout, row_kernel

F = TypeVar("F", bound=Callable[..., tuple[Tensor, ...]])
Axes = tuple[int | None, ...]

ALL, SUM = None, None  # in place of an axis: an argument for all rows, and a result that is summed over them

_BITS = {torch.float32: 0, torch.bool: 8, torch.int32: 32, torch.int64: 64}
_WIDEST = 40  # numbers in a row of one argument. The code grows with them, and torch's overhead matters less.
_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")
_kernel = cache(row_kernel)


class _Plan(NamedTuple):
    kernel: Callable[..., None]
    wholes: list[int]
    shapes: list[tuple[int, ...]]


def fused(arguments: Axes, results: Axes) -> Callable[[F], F]:
    """Takes the axis of the rows in each argument, of which the first has one, and in each result.

    The function may use what `kernels.rows.Block` has, and must not mix rows. An argument that is no tensor is compiled
    in. On a GPU, for wide rows, or under autograd, the function is simply called.
    """

    def decorate(function: F) -> F:
        planned = lru_cache(256)(lambda *kinds: _plan(function, kinds, arguments, results))

        @wraps(function)
        def call(*given: Any) -> tuple[Tensor, ...]:
            tensors = [own for own in given if isinstance(own, Tensor)]
            kinds = [(x.shape, x.stride(), x.dtype, x.is_cpu) if isinstance(x, Tensor) else x for x in given]
            recorded = torch.is_grad_enabled() and any(own.requires_grad for own in tensors)
            if recorded or not (plan := planned(*kinds)):
                pairs = zip(function(*given), results, strict=True)
                return tuple(own.sum(0) if axis is SUM else own for own, axis in pairs)
            found = tuple(map(_FLOATS.new_empty, plan.shapes))
            plan.kernel(*plan.wholes, *map(Tensor.data_ptr, (*tensors, *found)))
            return found

        return cast(F, call)

    return decorate


def _plan(function: Callable[..., Any], kinds: tuple[Any, ...], arguments: Axes, results: Axes) -> _Plan | None:
    given, wholes = list(kinds), [count := kinds[0][0][arguments[0]]]
    for place, (kind, axis) in enumerate(zip(kinds, arguments, strict=True)):
        if isinstance(kind, tuple):
            shape, strides, dtype, on_cpu = kind
            assert axis is None or shape[axis] == count
            if not (on_cpu and dtype in _BITS and 0 < math.prod(shape := _with_rows(shape, axis, 1)) <= _WIDEST):
                return None
            given[place] = Layout(shape, axis, _BITS[dtype])
            wholes += strides
    kernel, outputs = _kernel(function, tuple(given), results, this_cpu())
    shapes = [_with_rows(shape, axis, count) for shape, axis, _ in outputs]
    wholes += [math.prod(shape[axis + 1 :]) for shape in shapes for axis in range(len(shape))]
    return _Plan(kernel, wholes, shapes)


def _with_rows(shape: tuple[int, ...], axis: int | None, count: int) -> tuple[int, ...]:
    return tuple(count if own == axis else size for own, size in enumerate(shape))
