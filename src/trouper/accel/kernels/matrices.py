"""Writing code for matrices: products, transposes and sums."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from trouper.accel.kernels.code import Code
from trouper.accel.kernels.values import Value, Whole

_MOST_ROWS = 8  # in a block, since each needs a register for its address
_DOT_LANES = 8  # on every CPU, so that they all round alike

Sizes = tuple[Whole, Whole, int]
"""The rows, depth and columns of a product."""

Steps = int | tuple[tuple[int, int], ...]
"""How far apart neighbours are. An index that runs over a grid has the size and step of each of the grid's axes."""


class Matrix(NamedTuple):
    start: Value
    row_steps: Steps
    column_steps: Steps = 1
    picks: Callable[[Whole], Whole] | None = None  # where each row lies, if it has only some; then it can't be moved

    def at(self, row: Whole, column: Whole = 0) -> Value:
        row = self.picks(row) if self.picks else row
        return self.start + _offset(self.row_steps, row) + _offset(self.column_steps, column)

    def moved(self, row: Whole, column: Whole = 0) -> "Matrix":
        return self._replace(start=self.at(row, column))

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.column_steps, self.row_steps)


def _offset(steps: Steps, index: Whole) -> Whole:
    if isinstance(steps, int):
        return index * steps
    offset: Whole = 0
    for size, step in reversed(steps):
        outer = index // size
        offset, index = offset + (index + outer * -size) * step, outer
    return offset


def _walk(code: Code, steps: Steps, count: Whole) -> Iterator[tuple[Whole, Whole]]:
    """Each index and its offset, with no division."""
    if isinstance(steps, int):
        yield from ((index, index * steps) for index in code.range(count))
    elif not steps:
        yield 0, 0
    else:
        size, step = steps[-1]
        for outer, offset in _walk(code, steps[:-1], count):
            for inner in code.range(size) if size > 1 else [0]:
                yield outer * size + inner, offset + inner * step


def padded(width: int) -> int:
    """A row step that starts each row on a cache line, and doesn't put a column's numbers in a few of its sets."""
    step = width + -width % 16
    return step + 16 * (step % 128 == 0)


def multiply(code: Code, left: Matrix, right: Matrix, out: Matrix, sizes: Sizes, plus: Matrix | None = None) -> None:
    """out = left @ right + plus. Only `left`'s columns may lie apart.

    A block of the result stays in registers. Each number is summed in order of depth, wherever it lies in a block.
    """
    (rows, depth, columns), lanes = sizes, code.lanes
    is_flat = isinstance(rows, int) and rows <= 2  # Then a block must be wide, or its sums would wait for each other.
    for first_column, width in code.pieces(columns, lanes * (4 if is_flat else code.cpu.registers // 8)):
        vectors = [(first_column + start, min(lanes, width - start)) for start in range(0, width, lanes)]
        height = min(_MOST_ROWS, code.cpu.registers * 3 // 4 // len(vectors))
        height = min(height, rows) if isinstance(rows, int) else height
        for first_row in code.range(rows, height):
            # The last block repeats the last row to fill itself, so every sum is complete before any is stored.
            block = [(first_row + row).at_most(rows - 1) for row in range(height)]
            starts, sums = [left.at(row) for row in block], [[code.variable() for _ in vectors] for _ in block]
            for k, offset in _walk(code, left.column_steps, depth):
                loaded = [code.load(right.at(k, at), count) for at, count in vectors]
                for start, own in zip(starts, sums, strict=True):
                    factor = code.load_one(start + offset)
                    for total, vector in zip(own, loaded, strict=True):
                        total.value = code.multiply_add(factor, vector, total.value)
            results = [
                (out.at(row, at), total.value + code.load(plus.at(row, at), count) if plus else total.value, count)
                for row, own in zip(block, sums, strict=True)
                for total, (at, count) in zip(own, vectors, strict=True)
            ]
            for result in results:
                code.store(*result)


def multiply_narrow(code: Code, left: Matrix, right: Matrix, out: Matrix, sizes: Sizes, plus: Value) -> None:
    """out = left @ right.T + plus, where `plus` is one row. With few columns, these dot products are quicker."""
    rows, depth, columns = sizes
    assert isinstance(depth, int)
    with code.vectors_of(_DOT_LANES):
        for row in code.range(rows):
            sums = [code.variable() for _ in range(columns)]
            for at, count in code.pieces(depth):
                factors = code.load(left.at(row, at), count)
                for column, total in enumerate(sums):
                    total.value = code.multiply_add(factors, code.load(right.at(column, at), count), total.value)
            for column, total in enumerate(sums):
                code.store(out.at(row, column), code.total(total.value) + code.load_one(plus + column), 1)


def transpose(code: Code, source: Matrix, out: Matrix, rows: int, columns: int) -> None:
    """The rows of `out` need room for whole vectors. It swaps ever smaller corners of a square block."""
    lanes = code.lanes
    for first in code.range(rows, lanes):
        starts = [source.at((first + row).at_most(rows - 1)) for row in range(min(lanes, rows))]
        for column, count in code.pieces(columns):
            block = [code.load(start + column, count) for start in starts]
            block += [code.constant(0)] * (lanes - len(block))
            for size in (lanes >> halvings for halvings in range(1, lanes.bit_length())):
                upper = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
                lower = [lanes + lane if lane & size else lane + size for lane in range(lanes)]
                block = [
                    block[row & ~size].shuffled(lower if row & size else upper, block[row | size])
                    for row in range(lanes)
                ]
            for row in range(count):
                code.store(out.at(column + row, first), block[row], lanes)


def add_columns(code: Code, source: Matrix, out: Value, rows: Whole, columns: int) -> None:
    """Adds the sum of each column to `out`."""
    for first, width in code.pieces(columns, 4 * code.lanes):
        vectors = [(first + at, min(code.lanes, width - at), code.variable()) for at in range(0, width, code.lanes)]
        for row in code.range(rows):
            for at, count, total in vectors:
                total.value += code.load(source.at(row, at), count)
        for at, count, total in vectors:
            code.store(out + at, code.load(out + at, count) + total.value, count)


def nonzero_rows(
    code: Code, source: Matrix, rows: Whole, most: int, columns: int
) -> tuple[Value, Callable[[Whole], Value]]:
    """How many there are, and their `Matrix.picks`."""
    total, table = code.whole_variable(), code.table(most)
    for row in code.range(rows):
        found = code.variable()
        for at, count in code.pieces(columns):
            found.value = code.load(source.at(row, at), count).if_equal(0, found.value, 1)
        table[total.value] = row
        total.value += found.value.any_nonzero()
    return total.value, table.__getitem__


def clear(code: Code, start: Value, length: int) -> None:
    for at, count in code.pieces(length):
        code.store(start + at, code.constant(0), count)
