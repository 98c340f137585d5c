"""Writing code for a product whose left matrix is mostly zeros, as a ReLU's outputs and their gradients are.

Each row's nonzero numbers are listed as the bits of a whole number, and only those are multiplied. That takes a load
for every multiplication, so the right matrix is used one panel at a time, and a panel fits in the nearest cache.
"""

from collections.abc import Iterator

from trouper.accel.kernels.code import Code
from trouper.accel.kernels.matrices import Matrix, Sizes
from trouper.accel.kernels.values import Table, Whole

DEPTH = 64  # of a panel. It is the same on every CPU, since it decides the order of the sums.
LEAST_COLUMNS = 64  # With fewer, each sum waits for the one before it, and skipping zeros gains nothing.
_VECTORS = 8  # across a panel
_SET_STEP = 128  # Rows whose step is a multiple of this fall in a few of the cache's sets.


def multiply_sparse(
    code: Code, left: Matrix, right: Matrix, out: Matrix, sizes: Sizes, plus: Matrix, most_rows: int
) -> None:
    """out = left @ right + plus. `left` may be transposed. It adds the panels' products in order of depth."""
    (rows, depth, columns), lanes = sizes, code.lanes
    masks, across = code.table(most_rows + lanes), _VECTORS * lanes
    is_crowded = isinstance(right.row_steps, int) and right.row_steps % _SET_STEP == 0
    packed = Matrix(code.scratch(DEPTH * across), across) if is_crowded else None
    for first, count in _masked_panels(code, left, rows, depth, masks):
        is_first = code.whole_variable(first).value.if_equal(0, 1, 0)
        for column, width in code.pieces(columns, across):
            vectors = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
            panel = right.moved(first, column)
            if packed:
                for k in code.range(count):
                    for at, size in vectors:
                        code.store(packed.at(k, at), code.load(panel.at(k, at), size), size)
                panel = packed
            for row in code.range(rows):
                own_row, sums = Matrix(left.at(row, first), 0, left.column_steps), [code.variable() for _ in vectors]
                for bits in code.while_nonzero(remaining := code.whole_variable(masks[row])):
                    k, remaining.value = bits.lowest_bit(), bits & (bits - 1)
                    factor, line = code.load_one(own_row.at(0, k)), panel.at(k)
                    for total, (at, size) in zip(sums, vectors, strict=True):
                        total.value = code.multiply_add(factor, code.load(line + at, size), total.value)
                into = out.at(row, column)
                before = into if plus is out else is_first.if_equal(1, plus.at(row, column), into)
                for total, (at, size) in zip(sums, vectors, strict=True):
                    code.store(into + at, total.value + code.load(before + at, size), size)


def _masked_panels(code: Code, left: Matrix, rows: Whole, depth: Whole, masks: Table) -> Iterator[tuple[Whole, Whole]]:
    """Gives each panel's start and depth, once `masks` shows where each row of `left` is not zero within it."""
    if left.column_steps == 1:
        assert isinstance(depth, int)
        for first, count in code.pieces(depth, DEPTH):
            with code.vectors_of(DEPTH):
                for row in code.range(rows):
                    masks[row] = code.load(left.at(row, first), count).nonzero_bits()
            yield first, count
    else:
        assert isinstance(rows, int)
        assert not isinstance(depth, int)
        for start in code.range(depth, DEPTH):
            length = (depth - start).at_most(DEPTH)
            for first_row, count in code.pieces(rows):
                bits = code.whole_variable(0, code.lanes)
                for k in code.range(length):
                    flags = code.load(left.at(first_row, start + length - k - 1), count).nonzero_flags()
                    bits.value = bits.value + bits.value + flags
                masks[first_row] = bits.value
            yield start, length
