"""Writing a function on vectors of float32 in Python's syntax, and compiling it.

Running the Python only writes the function, so a `for` over `Code.range` goes round once, and any other is unrolled.
Nothing is reordered or approximated behind the writer's back, and no result depends on an address.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from trouper.accel.kernels.compiler import Cpu, Kernel, machine_code
from trouper.accel.kernels.values import (
    ADDRESS,
    FLOAT,
    INT,
    INT32,
    Number,
    Table,
    Value,
    Variable,
    Whole,
    as_raw,
    constant_vector,
)

SLACK = 16  # the further numbers that a buffer needs, to be `Code.aligned`
_KERNEL = ir.FunctionType(ir.VoidType(), [ADDRESS])  # of an array of 64-bit arguments


class Code:
    """One function. Its arguments are the `wholes` and `addresses` that are asked for, in that order."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu, self.lanes = cpu, cpu.lanes
        self._module, self._vector = ir.Module(), ir.VectorType(FLOAT, cpu.lanes)
        self._function = ir.Function(self._module, _KERNEL, "kernel")
        self._argument_count = 0
        self._builder = ir.IRBuilder(self._function.append_basic_block())

    def wholes(self, count: int) -> list[Value]:
        return self._arguments(INT, count)

    def addresses(self, count: int) -> list[Value]:
        return self._arguments(ADDRESS, count)

    def range(self, stop: Whole, step: int = 1) -> Iterator[Value]:
        builder, before, end = self._builder, self._builder.block, as_raw(stop, INT)
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed(">", end, INT(0)), body, after)
        builder.position_at_end(body)
        index = builder.phi(INT)
        yield self._value(index)
        following = builder.add(index, INT(step), flags=("nsw", "nuw"))
        index.add_incoming(INT(0), before)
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
        self.lanes, self._vector = lanes, ir.VectorType(FLOAT, lanes)
        yield
        self.lanes, self._vector = usual

    def while_nonzero(self, variable: Variable) -> Iterator[Value]:
        """Loops for as long as a whole number is not zero, and gives its value. The loop must change it."""
        builder = self._builder
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("!=", variable.value.raw, INT(0)), body, after)
        builder.position_at_end(body)
        yield variable.value
        builder.cbranch(builder.icmp_signed("!=", variable.value.raw, INT(0)), body, after)
        builder.position_at_end(after)

    def table(self, size: int) -> Table:
        return self.table_at(Variable(self._builder, ir.ArrayType(INT, size)).address)

    def table_at(self, start: Value) -> Table:
        return Table(self._builder, start)

    def scratch(self, size: int) -> Value:
        """The address of so many float32, which are aligned and have no value yet."""
        return self.aligned(Variable(self._builder, ir.ArrayType(FLOAT, size + SLACK)).address)

    def whole_variable(self, first: Whole = 0, count: int | None = None) -> Variable:
        """With a `count`, it holds a vector of whole numbers."""
        kind = ir.VectorType(INT, count) if count else INT
        variable = Variable(self._builder, kind)
        variable.value = self._value(as_raw(first, kind))
        return variable

    def variable(self) -> Variable:
        """One that is zero whenever the function gets here."""
        variable = Variable(self._builder, self._vector)
        variable.value = self.constant(0)
        return variable

    def constant(self, number: float) -> Value:
        return self._value(as_raw(number, self._vector))

    def load(self, address: Value, count: int) -> Value:
        """It reads no more than `count` numbers, and the vector's others are zero."""
        if count == self.lanes:
            return self._value(self._builder.load(address.raw, typ=self._vector, align=4))
        mask = constant_vector(ir.IntType(1), tuple(lane < count for lane in range(self.lanes)))
        return self._intrinsic("masked.load", address.raw, INT32(4), mask, as_raw(0, self._vector), suffix=".p0")

    def load_whole(self, start: Value, offset: Whole, count: int, bits: int) -> Value:
        """From an array of whole numbers, as the first numbers of a vector. Only bytes are unsigned."""
        builder, kind = self._builder, ir.IntType(bits)
        place = builder.gep(start.raw, [as_raw(offset, INT)], source_etype=kind)
        whole = builder.load(place, typ=ir.VectorType(kind, count), align=1)
        numbers = (builder.uitofp if bits == 8 else builder.sitofp)(whole, ir.VectorType(FLOAT, count))
        return self._value(numbers).shuffled([min(lane, count) for lane in range(self.lanes)])

    def store_flags(self, start: Value, offset: Whole, vector: Value) -> None:
        """Writes a byte for each of the vector's numbers, which is 1 unless that is zero."""
        builder, kind = self._builder, ir.IntType(8)
        flags = builder.fcmp_unordered("!=", vector.raw, as_raw(0, self._vector))
        place = builder.gep(start.raw, [as_raw(offset, INT)], source_etype=kind)
        builder.store(builder.zext(flags, ir.VectorType(kind, self.lanes)), place, 1)

    def store_wholes(self, start: Value, offset: Whole, vector: Value) -> None:
        """Writes an int64 for each of the vector's numbers."""
        self.table_at(start)[offset] = self._value(self._builder.fptosi(vector.raw, ir.VectorType(INT, self.lanes)))

    def call(self, function: Value, *arguments: Whole) -> Value:
        """Calls the C function at an address, which is a whole number like its arguments. Gives its `int` result."""
        builder, signature = self._builder, ir.FunctionType(INT32, [INT] * len(arguments))
        pointer = builder.inttoptr(function.raw, signature.as_pointer())
        return self._value(builder.sext(builder.call(pointer, [as_raw(own, INT) for own in arguments]), INT))

    def load_one(self, address: Value) -> Value:
        """A vector that is full of one number."""
        number = self._builder.load(address.raw, typ=ir.VectorType(FLOAT, 1), align=4)
        return self._value(number).shuffled([0] * self.lanes)

    def store(self, address: Value, vector: Value, count: int) -> None:
        self._builder.store((vector if count == self.lanes else vector.shuffled(range(count))).raw, address.raw, 4)

    def aligned(self, address: Value) -> Value:
        """The first address from there that starts a cache line."""
        builder = self._builder
        gap = builder.and_(builder.neg(builder.ptrtoint(address.raw, INT)), INT(63))
        return address + self._value(gap) // 4

    def multiply_add(self, first: Value, second: Number, plus: Number) -> Value:
        """Rounded once, where the CPU can."""
        return self._intrinsic("fmuladd", *(as_raw(each, self._vector) for each in (first, second, plus)))

    def square_root(self, vector: Value) -> Value:
        return self._intrinsic("sqrt", vector.raw)

    def absolute(self, vector: Value) -> Value:
        return self._intrinsic("fabs", vector.raw)

    def floor(self, vector: Value) -> Value:
        return self._intrinsic("floor", vector.raw)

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
        places = (self._builder.gep(array, [INT(first + i)], source_etype=INT) for i in range(count))
        return [self._value(self._builder.load(place, typ=kind)) for place in places]

    def _intrinsic(self, name: str, *arguments: Any, suffix: str = "") -> Value:
        name = f"llvm.{name}.v{self.lanes}f32{suffix}"
        signature = ir.FunctionType(self._vector, [argument.type for argument in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self._value(self._builder.call(function, arguments))

    def _value(self, raw: Any) -> Value:
        return Value(self._builder, raw)
