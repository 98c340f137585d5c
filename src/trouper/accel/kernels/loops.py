"""Kernels that apply one formula to each element of some strided arrays, or reduce an array by one.

Sizes and strides are arguments, so a process compiles each formula once, whatever the shapes.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from trouper.accel.kernels import functions
from trouper.accel.kernels.caching import cached
from trouper.accel.kernels.code import Code
from trouper.accel.kernels.compiler import Cpu, Kernel
from trouper.accel.kernels.values import Value, Whole

AXES = 3
DOT_STEP = 16
FLOAT = 0
"""Stands for float32 among the operands' kinds. Any other kind is the number of bits of a flag or a whole number."""


def _maximum(a: Value, b: Value) -> Value:
    """Like `_minimum`, and like torch, it is NaN if either is."""
    return b.if_equal(b, a.at_least(b), b)


def _minimum(a: Value, b: Value) -> Value:
    return b.if_equal(b, a.at_most(b), b)


FORMULAS: dict[str, Callable[..., Value]] = {
    "copy": lambda code, x: x,
    "add": lambda code, a, b: a + b,
    "sub": lambda code, a, b: a - b,
    "mul": lambda code, a, b: a * b,
    "div": lambda code, a, b: a / b,
    "multiply_add": Code.multiply_add,
    "maximum": lambda code, a, b: _maximum(a, b),
    "minimum": lambda code, a, b: _minimum(a, b),
    "clamp": lambda code, x, low, high: _minimum(_maximum(x, low), high),
    "where": lambda code, flag, a, b: flag.if_equal(0, b, a),
    "eq": lambda code, a, b: a.if_equal(b, 1, 0),
    "ne": lambda code, a, b: a.if_equal(b, 0, 1),
    "lt": lambda code, a, b: a.if_below(b, 1, 0),
    "le": lambda code, a, b: a.if_below(b, 1, a.if_equal(b, 1, 0)),
    "and": lambda code, a, b: a.if_equal(0, 0, b.if_equal(0, 0, 1)),
    "or": lambda code, a, b: a.if_equal(0, b.if_equal(0, 0, 1), 1),
    "abs": Code.absolute,
    "sign": lambda code, x: x.if_below(0, -1, code.constant(0).if_below(x, 1, 0)),
    "floor": Code.floor,
    "sqrt": Code.square_root,
    "exp": functions.exp_in_full,
    "log": functions.log,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "softplus": functions.softplus,
    "lerp": lambda code, a, b, t: t.if_below(0.5, code.multiply_add(b - a, t, a), code.multiply_add(b - a, t - 1, b)),
    "hardshrink": lambda code, x, limit: limit.if_below(code.absolute(x), x, x.if_equal(x, 0, x)),
    "tanh_backward": lambda code, gradient, y: gradient - gradient * y * y,
    "sigmoid_backward": lambda code, gradient, y: gradient * (y - y * y),
    "softplus_backward": lambda code, gradient, x: gradient * functions.sigmoid(code, x),
    "threshold_backward": lambda code, gradient, x, limit: limit.if_below(x, gradient, x.if_equal(x, 0, gradient)),
}
REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "add": (operator.add, 0.0),
    "maximum": (_maximum, -math.inf),
    "minimum": (_minimum, math.inf),
}
"""Each has its way to combine two numbers, and the number that changes nothing."""


@cached
def elementwise(formula: str, kinds: tuple[int, ...], cpu: Cpu) -> Kernel:
    """Gives kernel(*sizes, vectorised, *arrays), where each array is its address and its strides, the result first.

    The first `vectorised` elements of the last axis are taken a vector at a time. That needs a stride there of 1, or
    of 0 for an input.
    """
    code = Code(cpu)
    *outer, size, vectorised = code.wholes(AXES + 1)
    out, *inputs = arrays = [_Array(code, kind) for kind in kinds]
    for _ in _rows(code, outer, arrays):
        for index in code.range(vectorised, code.lanes):
            out.store(index, FORMULAS[formula](code, *(array.vector(index) for array in inputs)))
        with code.vectors_of(1):
            for index in code.range(size - vectorised):
                at = vectorised + index
                out.store(at, FORMULAS[formula](code, *(array.element(at) for array in inputs)))
    return code.compiled()


@cached
def reduction(formula: str, kind: int, cpu: Cpu) -> Kernel:
    """It takes what `elementwise` does, for two arrays, and combines each row of the second into the first."""
    code, (combine, neutral) = Code(cpu), REDUCTIONS[formula]
    *outer, size, vectorised = code.wholes(AXES + 1)
    out, source = arrays = [_Array(code, FLOAT), _Array(code, kind)]
    for _ in _rows(code, outer, arrays):
        totals = code.variable()
        totals.value = code.constant(neutral)
        for index in code.range(vectorised, code.lanes):
            totals.value = combine(totals.value, source.vector(index))
        first = code.total(totals.value, combine).shuffled([0])
        with code.vectors_of(1):
            total = code.variable()
            total.value = first
            for index in code.range(size - vectorised):
                total.value = combine(total.value, source.element(vectorised + index))
            out.store(0, combine(out.element(0), total.value))
    return code.compiled()


@cached
def dot(cpu: Cpu) -> Kernel:
    """Gives kernel(size, out, first, second), for contiguous arrays whose size is a multiple of `DOT_STEP`."""
    code = Code(cpu)
    (size,), (out, first, second) = code.wholes(1), code.addresses(3)
    with code.vectors_of(DOT_STEP):
        totals = code.variable()
        for at in code.range(size, DOT_STEP):
            a, b = code.load(first + at, DOT_STEP), code.load(second + at, DOT_STEP)
            totals.value = code.multiply_add(a, b, totals.value)
        code.store(out, code.total(totals.value), 1)
    return code.compiled()


class _Array:
    """An operand of a kernel, and the place in it of the row that is being worked on."""

    def __init__(self, code: Code, kind: int) -> None:
        self._code, self._kind = code, kind
        (self._start,), (*self._outer_strides, self._stride) = code.addresses(1), code.wholes(AXES)
        with code.vectors_of(2 * code.lanes):
            self._spare = code.variable().address  # which is read in place of a row that is a single number

    def go_to(self, indices: list[Value]) -> None:
        self._row: Any = sum(index * stride for index, stride in zip(indices, self._outer_strides, strict=True))
        self._first = self._read(self._start, self._row, 1).shuffled([0] * self._code.lanes)

    def element(self, index: Whole) -> Value:
        return self._read(self._start, self._row + self._stride * index, 1)

    def vector(self, index: Value) -> Value:
        start = self._stride.if_equal(0, self._spare, self._start)
        numbers = self._read(start, (self._row + index) * self._stride, self._code.lanes)
        return self._stride.if_equal(0, self._first, numbers)

    def store(self, index: Whole, values: Value) -> None:
        offset = self._row + self._stride * index
        if self._kind == FLOAT:
            self._code.store(self._start + offset, values, self._code.lanes)
        elif self._kind == 64:
            self._code.store_wholes(self._start, offset, values)
        else:
            self._code.store_flags(self._start, offset, values)

    def _read(self, start: Value, offset: Whole, count: int) -> Value:
        with self._code.vectors_of(count):
            if self._kind == FLOAT:
                return self._code.load(start + offset, count)
            return self._code.load_whole(start, offset, count, self._kind)


def _rows(code: Code, sizes: list[Value], arrays: list[_Array]) -> Iterator[None]:
    for first in code.range(sizes[0]):
        for second in code.range(sizes[1]):
            for array in arrays:
                array.go_to([first, second])
            yield
