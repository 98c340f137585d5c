"""The numbers, vectors and addresses of a kernel, and the places that hold them while it runs."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir

FLOAT, INT, INT32, ADDRESS = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.PointerType()


class Value:
    """A whole number, a vector, or the address of a float32. A Python number beside a vector fills one."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self._builder, self.raw = builder, raw

    def __add__(self, other: "Number") -> "Value":
        if self.raw.type == ADDRESS:
            return self._new(self._builder.gep(self.raw, [as_raw(other, INT)], source_etype=FLOAT))
        return self._apply("add", other)

    def __sub__(self, other: "Number") -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: "Number") -> "Value":
        return self._apply("mul", other)

    def __truediv__(self, other: "Number") -> "Value":
        return self._apply("div", other)

    def __floordiv__(self, other: int) -> "Value":
        return self._apply("udiv", other)

    def __and__(self, other: "Whole") -> "Value":
        return self._apply("and_", other)

    __radd__, __rmul__ = __add__, __mul__

    def if_below(self, limit: "Number", then: "Number", otherwise: "Number") -> "Value":
        """A NaN is not below anything."""
        return self._choose("<", limit, then, otherwise)

    def if_equal(self, other: "Number", then: "Number", otherwise: "Number") -> "Value":
        return self._choose("==", other, then, otherwise)

    def at_least(self, limit: "Number") -> "Value":
        return self.if_below(limit, limit, self)

    def at_most(self, limit: "Number") -> "Value":
        """Like `at_least`, it keeps a NaN."""
        return self._new(as_raw(limit, self.raw.type)).if_below(self, limit, self)

    def shifted_left(self, bits: int) -> "Value":
        """A vector, with each number's bits moved."""
        whole = self._builder.bitcast(self.raw, ir.VectorType(INT32, self.raw.type.count))
        return self._new(self._builder.bitcast(self._builder.shl(whole, as_raw(bits, whole.type)), self.raw.type))

    def exponents(self) -> "Value":
        """Of a vector of positive numbers: their logarithms to base 2, rounded down."""
        whole = self._builder.bitcast(self.raw, ir.VectorType(INT32, self.raw.type.count))
        return self._new(self._builder.sitofp(self._builder.lshr(whole, as_raw(23, whole.type)), self.raw.type)) - 127

    def any_nonzero(self) -> "Value":
        """Of a vector, as the whole number 0 or 1."""
        return self.nonzero_bits().if_equal(0, 0, 1)

    def nonzero_bits(self) -> "Value":
        """Of a vector of up to 64 numbers: a whole number with a bit for each, the first lowest. A NaN is not zero."""
        bits = self._builder.bitcast(self._nonzero(), ir.IntType(self.raw.type.count))
        return self._new(self._builder.zext(bits, INT))

    def nonzero_flags(self) -> "Value":
        """Of a vector, as a vector of the whole numbers 0 and 1."""
        return self._new(self._builder.zext(self._nonzero(), ir.VectorType(INT, self.raw.type.count)))

    def lowest_bit(self) -> "Value":
        """Of a whole number other than zero: the place of its lowest bit that is set."""
        return self._new(self._builder.cttz(self.raw, ir.IntType(1)(1)))

    def _nonzero(self) -> Any:
        return self._builder.fcmp_unordered("!=", self.raw, as_raw(0, self.raw.type))

    def shuffled(self, places: Sequence[int], second: "Number" = 0) -> "Value":
        """The numbers at these places, in this vector and a second one after it."""
        order = constant_vector(INT32, tuple(places))
        return self._new(self._builder.shuffle_vector(self.raw, as_raw(second, self.raw.type), order))

    def _choose(self, relation: str, other: "Number", then: "Number", otherwise: "Number") -> "Value":
        kind = self.raw.type
        compare = self._builder.icmp_signed if kind == INT else self._builder.fcmp_ordered
        holds = compare(relation, self.raw, as_raw(other, kind))
        return self._new(self._builder.select(holds, as_raw(then, kind), as_raw(otherwise, kind)))

    def _apply(self, operation: str, other: "Number") -> "Value":
        prefix = "" if getattr(self.raw.type, "element", self.raw.type) == INT else "f"
        return self._new(getattr(self._builder, prefix + operation)(self.raw, as_raw(other, self.raw.type)))

    def _new(self, raw: Any) -> "Value":
        return Value(self._builder, raw)


Number = Value | float
Whole = Value | int


def as_raw(number: Number, kind: Any) -> Any:
    if isinstance(number, Value):
        return number.raw
    if isinstance(kind, ir.VectorType):
        return constant_vector(kind.element, (float(number) if kind.element == FLOAT else number,) * kind.count)
    return ir.Constant(kind, number)


@cache
def constant_vector(kind: Any, numbers: tuple[float, ...]) -> Any:
    return ir.Constant(ir.VectorType(kind, len(numbers)), list(numbers))


class Variable:
    """A value that a loop changes. It ends up in a register unless its `address` is used. An array is not cleared."""

    def __init__(self, builder: Any, kind: Any) -> None:
        self._builder, self._kind, here = builder, kind, builder.block
        builder.position_at_start(builder.function.entry_basic_block)
        self._place = builder.alloca(kind)
        self._place.type = ADDRESS
        if not isinstance(kind, ir.ArrayType):
            builder.store(ir.Constant(kind, None), self._place)
        builder.position_at_end(here)
        self.address = Value(builder, self._place)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._place, typ=self._kind))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._place)


class Table:
    """Whole numbers in memory, which are the kernel's own or a caller's int64."""

    def __init__(self, builder: Any, start: Value) -> None:
        self._builder, self._start = builder, start

    def __getitem__(self, index: Whole) -> Value:
        return Value(self._builder, self._builder.load(self._slot(index), typ=INT))

    def __setitem__(self, index: Whole, value: Whole) -> None:
        """A vector of whole numbers fills as many places."""
        self._builder.store(as_raw(value, INT), self._slot(index), 8)

    def _slot(self, index: Whole) -> Any:
        return self._builder.gep(self._start.raw, [as_raw(index, INT)], source_etype=INT)
