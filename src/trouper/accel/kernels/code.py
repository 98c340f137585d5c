"""Writing a function on vectors of float32 in Python's syntax, and compiling it.

Running the Python only writes the function, so a `for` over `Code.range` goes round once, and any other is unrolled.
Nothing is reordered or approximated behind the writer's back, and no result depends on an address.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import ir

from trouper.accel.kernels.compiler import Cpu, Kernel, machine_code

SLACK = 16  # the further numbers that a buffer needs, to be `Code.aligned`
_FLOAT, _INT, _INT32, _ADDRESS = ir.FloatType(), ir.IntType(64), ir.IntType(32), ir.PointerType()
_KERNEL = ir.FunctionType(ir.VoidType(), [_ADDRESS])  # of an array of 64-bit arguments


class Value:
    """A whole number, a vector, or the address of a float32. A Python number beside a vector fills one."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self._builder, self.raw = builder, raw

    def __add__(self, other: "Number") -> "Value":
        if self.raw.type == _ADDRESS:
            return self._new(self._builder.gep(self.raw, [_raw(other, _INT)], source_etype=_FLOAT))
        return self._apply("add", other)

    def __sub__(self, other: "Number") -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: "Number") -> "Value":
        return self._apply("mul", other)

    def __truediv__(self, other: "Number") -> "Value":
        return self._apply("div", other)

    def __floordiv__(self, other: int) -> "Value":
        return self._apply("udiv", other)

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
        return self._new(_raw(limit, self.raw.type)).if_below(self, limit, self)

    def shifted_left(self, bits: int) -> "Value":
        """A vector, with each number's bits moved."""
        whole = self._builder.bitcast(self.raw, ir.VectorType(_INT32, self.raw.type.count))
        return self._new(self._builder.bitcast(self._builder.shl(whole, _raw(bits, whole.type)), self.raw.type))

    def exponents(self) -> "Value":
        """Of a vector of positive numbers: their logarithms to base 2, rounded down."""
        whole = self._builder.bitcast(self.raw, ir.VectorType(_INT32, self.raw.type.count))
        return self._new(self._builder.sitofp(self._builder.lshr(whole, _raw(23, whole.type)), self.raw.type)) - 127

    def any_nonzero(self) -> "Value":
        """Of a vector, as the whole number 0 or 1. A NaN is not zero."""
        flags = self._builder.fcmp_unordered("!=", self.raw, _raw(0, self.raw.type))
        bits = self._builder.bitcast(flags, ir.IntType(self.raw.type.count))
        return self._new(self._builder.zext(self._builder.icmp_unsigned("!=", bits, bits.type(0)), _INT))

    def shuffled(self, places: Sequence[int], second: "Number" = 0) -> "Value":
        """The numbers at these places, in this vector and a second one after it."""
        order = _vector(_INT32, tuple(places))
        return self._new(self._builder.shuffle_vector(self.raw, _raw(second, self.raw.type), order))

    def _choose(self, relation: str, other: "Number", then: "Number", otherwise: "Number") -> "Value":
        kind = self.raw.type
        compare = self._builder.icmp_signed if kind == _INT else self._builder.fcmp_ordered
        holds = compare(relation, self.raw, _raw(other, kind))
        return self._new(self._builder.select(holds, _raw(then, kind), _raw(otherwise, kind)))

    def _apply(self, operation: str, other: "Number") -> "Value":
        prefix = "" if self.raw.type == _INT else "f"
        return self._new(getattr(self._builder, prefix + operation)(self.raw, _raw(other, self.raw.type)))

    def _new(self, raw: Any) -> "Value":
        return Value(self._builder, raw)


Number = Value | float
Whole = Value | int


def _raw(number: Number, kind: Any) -> Any:
    if isinstance(number, Value):
        return number.raw
    if isinstance(kind, ir.VectorType):
        return _vector(kind.element, (float(number) if kind.element == _FLOAT else number,) * kind.count)
    return ir.Constant(kind, number)


@cache
def _vector(kind: Any, numbers: tuple[float, ...]) -> Any:
    return ir.Constant(ir.VectorType(kind, len(numbers)), list(numbers))


class Variable:
    """A value that a loop changes. It starts at zero, and ends up in a register unless its `address` is used."""

    def __init__(self, builder: Any, kind: Any) -> None:
        self._builder, self._kind, here = builder, kind, builder.block
        builder.position_at_start(builder.function.entry_basic_block)
        self._place = builder.alloca(kind)
        self._place.type = _ADDRESS
        builder.store(ir.Constant(kind, None), self._place)
        builder.position_at_end(here)
        self.address = Value(builder, self._place)

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._place, typ=self._kind))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._place)


class Code:
    """One function. Its arguments are the `wholes` and `addresses` that are asked for, in that order."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu, self.lanes = cpu, cpu.lanes
        self._module, self._vector = ir.Module(), ir.VectorType(_FLOAT, cpu.lanes)
        self._function = ir.Function(self._module, _KERNEL, "kernel")
        self._argument_count = 0
        self._builder = ir.IRBuilder(self._function.append_basic_block())

    def wholes(self, count: int) -> list[Value]:
        return self._arguments(_INT, count)

    def addresses(self, count: int) -> list[Value]:
        return self._arguments(_ADDRESS, count)

    def range(self, stop: Whole, step: int = 1) -> Iterator[Value]:
        builder, before, end = self._builder, self._builder.block, _raw(stop, _INT)
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed(">", end, _INT(0)), body, after)
        builder.position_at_end(body)
        index = builder.phi(_INT)
        yield self._value(index)
        following = builder.add(index, _INT(step), flags=("nsw", "nuw"))
        index.add_incoming(_INT(0), before)
        index.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, end), body, after)
        builder.position_at_end(after)

    def pieces(self, length: int, size: int | None = None) -> Iterator[tuple[Whole, int]]:
        """The start and length of each: a loop over those of full size, by default a vector's, and then the rest."""
        size = size or self.lanes
        if full := length - length % size:
            yield from ((start, size) for start in self.range(full, size))
        if length > full:
            yield full, length - full

    @contextmanager
    def vectors_of(self, lanes: int) -> Iterator[None]:
        """Changes the length of a vector. One of several registers lets chains of dependent operations overlap."""
        usual = self.lanes, self._vector
        self.lanes, self._vector = lanes, ir.VectorType(_FLOAT, lanes)
        yield
        self.lanes, self._vector = usual

    def select(
        self, stop: Whole, most: int, wanted: Callable[[Value], Value]
    ) -> tuple[Value, Callable[[Whole], Value]]:
        """Lists the indices below `stop` for which `wanted` is 1 and not 0. Gives how many, and a way to read one."""
        builder, count = self._builder, Variable(self._builder, _INT)
        table, count.value = Variable(builder, ir.ArrayType(_INT, most)).address.raw, self._value(_INT(0))

        def slot(place: Whole) -> Any:
            return builder.gep(table, [_raw(place, _INT)], source_etype=_INT)

        for index in self.range(stop):
            builder.store(index.raw, slot(count.value))
            count.value += wanted(index)
        return count.value, lambda place: self._value(builder.load(slot(place), typ=_INT))

    def variable(self) -> Variable:
        """One that is zero whenever the function gets here."""
        variable = Variable(self._builder, self._vector)
        variable.value = self.constant(0)
        return variable

    def constant(self, number: float) -> Value:
        return self._value(_raw(number, self._vector))

    def load(self, address: Value, count: int) -> Value:
        """It reads no more than `count` numbers, and the vector's others are zero."""
        if count == self.lanes:
            return self._value(self._builder.load(address.raw, typ=self._vector, align=4))
        mask = _vector(ir.IntType(1), tuple(lane < count for lane in range(self.lanes)))
        return self._intrinsic("masked.load", address.raw, _INT32(4), mask, _raw(0, self._vector), suffix=".p0")

    def load_whole(self, start: Value, offset: Whole, count: int, bits: int) -> Value:
        """From an array of whole numbers, as the first numbers of a vector. Only bytes are unsigned."""
        builder, kind = self._builder, ir.IntType(bits)
        place = builder.gep(start.raw, [_raw(offset, _INT)], source_etype=kind)
        whole = builder.load(place, typ=ir.VectorType(kind, count), align=1)
        numbers = (builder.uitofp if bits == 8 else builder.sitofp)(whole, ir.VectorType(_FLOAT, count))
        return self._value(numbers).shuffled([min(lane, count) for lane in range(self.lanes)])

    def store_flags(self, start: Value, offset: Whole, vector: Value) -> None:
        """Writes a byte for each of the vector's numbers, which is 1 unless that is zero."""
        builder, kind = self._builder, ir.IntType(8)
        flags = builder.fcmp_unordered("!=", vector.raw, _raw(0, self._vector))
        place = builder.gep(start.raw, [_raw(offset, _INT)], source_etype=kind)
        builder.store(builder.zext(flags, ir.VectorType(kind, self.lanes)), place, 1)

    def call_from(self, table: Value, row: Value) -> None:
        """Calls the kernel in a row of a table, which holds its address and that of its arguments."""
        builder = self._builder
        function, arguments = (builder.load((table + (row * 4 + at)).raw, typ=_ADDRESS) for at in (0, 2))
        builder.call(builder.inttoptr(builder.ptrtoint(function, _INT), _KERNEL.as_pointer()), [arguments])

    def load_one(self, address: Value) -> Value:
        """A vector that is full of one number."""
        number = self._builder.load(address.raw, typ=ir.VectorType(_FLOAT, 1), align=4)
        return self._value(number).shuffled([0] * self.lanes)

    def store(self, address: Value, vector: Value, count: int) -> None:
        self._builder.store((vector if count == self.lanes else vector.shuffled(range(count))).raw, address.raw, 4)

    def aligned(self, address: Value) -> Value:
        """The first address from there that starts a cache line."""
        builder = self._builder
        gap = builder.and_(builder.neg(builder.ptrtoint(address.raw, _INT)), _INT(63))
        return address + self._value(gap) // 4

    def multiply_add(self, first: Value, second: Number, plus: Number) -> Value:
        """Rounded once, where the CPU can."""
        return self._intrinsic("fmuladd", *(_raw(each, self._vector) for each in (first, second, plus)))

    def square_root(self, vector: Value) -> Value:
        return self._intrinsic("sqrt", vector.raw)

    def absolute(self, vector: Value) -> Value:
        return self._intrinsic("fabs", vector.raw)

    def total(self, vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
        """A vector that is full of the sum of this one's numbers, or of another combination of them."""
        for bit in range(self.lanes.bit_length() - 1):
            vector = combine(vector, vector.shuffled([lane ^ 1 << bit for lane in range(self.lanes)]))
        return vector

    def compiled(self) -> Kernel:
        self._builder.ret_void()
        return Kernel(machine_code(str(self._module), self.cpu), self._argument_count)

    def _arguments(self, kind: Any, count: int) -> list[Value]:
        (array,), first = self._function.args, self._argument_count
        self._argument_count += count
        places = (self._builder.gep(array, [_INT(first + i)], source_etype=_INT) for i in range(count))
        return [self._value(self._builder.load(place, typ=kind)) for place in places]

    def _intrinsic(self, name: str, *arguments: Any, suffix: str = "") -> Value:
        name = f"llvm.{name}.v{self.lanes}f32{suffix}"
        signature = ir.FunctionType(self._vector, [argument.type for argument in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self._value(self._builder.call(function, arguments))

    def _value(self, raw: Any) -> Value:
        return Value(self._builder, raw)
