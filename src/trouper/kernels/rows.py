"""One kernel for a function of each row, which is written as if for torch's tensors.

The function is run once, on stand-ins that write code. Each of a row's numbers becomes a vector over several rows.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from trouper.kernels import functions
from trouper.kernels.code import Code, Cpu, Value, Whole


class Layout(NamedTuple):
    shape: tuple[int, ...]  # with 1 for the rows
    rows: int | None  # their axis, or None for what every row shares
    bits: int = 0  # of a whole number or a flag, or 0 for float32


def _paired(operation: Callable[[Value, Value], Value]) -> Callable[["Block", Any], "Block"]:
    return lambda first, second: first.each(operation, second)


def _greater(a: Value, b: Value) -> Value:
    """Like `_lesser`, and like torch, it is NaN if either is."""
    return b.if_equal(b, a.at_least(b), b)


def _lesser(a: Value, b: Value) -> Value:
    return b.if_equal(b, a.at_most(b), b)


class Block:
    """It has the few methods of a tensor that the fused functions use. A flag is 0 or 1."""

    def __init__(self, code: Code, values: Any) -> None:
        self._code, self.values = code, np.asarray(values, object)
        self.shape = self.values.shape

    def each(self, operation: Callable[..., Value], *others: Any) -> "Block":
        arrays = [other.values if isinstance(other, Block) else self._code.constant(other) for other in others]
        return self._new(np.frompyfunc(operation, 1 + len(others), 1)(self.values, *arrays))

    __add__ = __radd__ = _paired(operator.add)
    __mul__ = __rmul__ = _paired(operator.mul)
    __sub__, __rsub__ = _paired(operator.sub), _paired(lambda a, b: b - a)
    __truediv__ = _paired(operator.truediv)
    __gt__ = _paired(lambda a, b: b.if_below(a, 1, 0))
    eq, ne = _paired(lambda a, b: a.if_equal(b, 1, 0)), _paired(lambda a, b: a.if_equal(b, 0, 1))
    maximum, minimum = _paired(_greater), _paired(_lesser)

    def __neg__(self) -> "Block":
        return self * -1

    def __getitem__(self, index: Any) -> "Block":
        return self._new(self.values[index])

    def abs(self) -> "Block":
        return self.maximum(-self)

    def clamp(self, low: Any, high: Any) -> "Block":
        return self.maximum(low).minimum(high)

    def where(self, flags: "Block", other: Any) -> "Block":
        return self.each(lambda own, flag, otherwise: flag.if_equal(0, otherwise, own), flags, other)

    def exp(self) -> "Block":
        return self.each(partial(functions.exp, self._code))

    def tanh(self) -> "Block":
        return self.each(partial(functions.tanh, self._code))

    def softplus(self) -> "Block":
        return self.maximum(0) + ((-self.abs()).exp() + 1).each(partial(functions.log, self._code))

    def log_softmax(self, axis: int) -> "Block":
        shifted = self - self._reduced(Value.at_least, axis, keepdim=True)
        return shifted - shifted.exp().sum(axis, keepdim=True).each(partial(functions.log, self._code))

    def sum(self, axis: int, keepdim: bool = False) -> "Block":
        return self._reduced(operator.add, axis, keepdim)

    def amin(self, axis: int) -> "Block":
        return self._reduced(_lesser, axis, keepdim=False)

    def chunk(self, count: int, axis: int) -> list["Block"]:
        return list(map(self._new, np.split(self.values, count, axis)))

    def cat(self, others: Sequence["Block"], axis: int) -> "Block":
        return self._new(np.concatenate([block.values for block in (self, *others)], axis))

    @classmethod
    def __torch_function__(cls, function: Any, _: object, arguments: Sequence[Any], keywords: object = None) -> Any:
        first, *rest = arguments
        return (
            first[0].cat(first[1:], *rest) if function.__name__ == "cat" else getattr(first, function.__name__)(*rest)
        )

    def _reduced(self, operation: Callable[[Value, Value], Value], axis: int, keepdim: bool) -> "Block":
        found = reduce(np.frompyfunc(operation, 2, 1), np.split(self.values, self.shape[axis], axis))
        return self._new(found if keepdim else found.squeeze(axis))

    def _new(self, values: Any) -> "Block":
        return Block(self._code, values)


class RowKernel(NamedTuple):
    call: Callable[..., None]  # with the number of rows, the strides of every input and output, and their addresses
    outputs: list[Layout]


def row_kernel(function: Callable[..., Any], given: Sequence[Any], axes: Sequence[int | None], cpu: Cpu) -> RowKernel:
    """What is `given` is a `Layout` or a constant. An output with no axis of rows is the sum over its first axis."""
    code = Code(cpu)
    (count,) = code.wholes(1)
    inputs = [_Port(code, own) for own in given if isinstance(own, Layout)]
    ports = iter(inputs)
    for first in code.range(count, code.lanes):
        rows = (count - first).at_most(code.lanes)
        for row in code.range(rows):
            for port in inputs:
                port.copy_in(first, row)
        results = function(*(next(ports).block() if isinstance(own, Layout) else own for own in given))
        shapes = [result.shape[axis is None :] for result, axis in zip(results, axes, strict=True)]
        outputs = [_Port(code, Layout(shape, axis)) for shape, axis in zip(shapes, axes, strict=True)]
        for port, result in zip(outputs, results, strict=True):
            port.take(result, rows)
        for row in code.range(rows):
            for port in outputs:
                port.copy_out(first, row)
    for port in outputs:
        port.finish()
    return RowKernel(code.compiled(brief=True), [port.layout for port in outputs])


class _Port:
    """An array of the kernel's, and room for a vector of each of a row's numbers."""

    def __init__(self, code: Code, layout: Layout) -> None:
        self._code, self.layout = code, layout
        self._strides, (self._start,) = code.wholes(len(layout.shape)), code.addresses(1)
        self._slots = [code.lasting_variable() for _ in np.ndindex(layout.shape)]

    def copy_in(self, first: Value, row: Value) -> None:
        for slot, offset in self._places(first + row) if self.layout.rows is not None else ():
            self._code.store(slot + row, self._read(offset), 1)

    def block(self) -> Block:
        code, shared = self._code, self.layout.rows is None
        values = [self._read(offset) if shared else code.load(slot, code.lanes) for slot, offset in self._places(0)]
        return Block(code, np.array(values, object).reshape(self.layout.shape))

    def take(self, result: Block, rows: Value) -> None:
        for slot, value in zip(self._slots, result.values.flat, strict=True):
            summed = self.layout.rows is None
            slot.value = slot.value + self._code.first_lanes(value, rows) if summed else value

    def copy_out(self, first: Value, row: Value) -> None:
        for slot, offset in self._places(first + row) if self.layout.rows is not None else ():
            self._code.store(self._start + offset, self._code.load_one(slot + row), 1)

    def finish(self) -> None:
        code = self._code
        for slot, offset in self._places(0) if self.layout.rows is None else ():
            code.store(self._start + offset, code.total(code.load(slot, code.lanes)), 1)

    def _read(self, offset: Whole) -> Value:
        if bits := self.layout.bits:
            return self._code.load_whole(self._start, offset, 1, bits).shuffled([0] * self._code.lanes)
        return self._code.load_one(self._start + offset)

    def _places(self, row: Whole) -> Iterator[tuple[Value, Whole]]:
        for slot, index in zip(self._slots, np.ndindex(self.layout.shape), strict=True):
            terms = (
                stride * (row if axis == self.layout.rows else index[axis]) for axis, stride in enumerate(self._strides)
            )
            yield slot.address, sum(terms)
