"""Kernels that pick one number in each row of a matrix, as a policy or a Q-network does for a Discrete action."""

from collections.abc import Iterator

from trouper.accel.kernels.caching import cached
from trouper.accel.kernels.code import Code
from trouper.accel.kernels.compiler import Cpu, Kernel
from trouper.accel.kernels.values import Value


@cached
def gather(cpu: Cpu) -> Kernel:
    """Gives kernel(*those of `_picks`), which copies each picked number to the vector."""
    code = Code(cpu)
    for picked, in_vector in _picks(code):
        code.store(in_vector, code.load_one(picked), 1)
    return code.compiled()


@cached
def scatter_add(cpu: Cpu) -> Kernel:
    """Gives kernel(*those of `_picks`), which adds the vector to the picked numbers."""
    code = Code(cpu)
    for picked, in_vector in _picks(code):
        code.store(picked, code.load_one(picked) + code.load_one(in_vector), 1)
    return code.compiled()


@cached
def argmax(cpu: Cpu) -> Kernel:
    """Gives kernel(rows, columns, row_step, column_step, matrix, out). As in torch, the first NaN or maximum wins."""
    code = Code(cpu)
    (rows, columns, row_step, column_step), (matrix, out) = code.wholes(4), code.addresses(2)
    with code.vectors_of(1):
        for row in code.range(rows):
            start, best, place = matrix + row * row_step, code.variable(), code.whole_variable()
            best.value = code.load_one(start)
            for column in code.range(columns):
                x, old = code.load_one(start + column * column_step), best.value
                wins = old.if_equal(old, x.if_equal(x, old.if_below(x, 1, 0), 1), 0)
                best.value, place.value = wins.if_equal(0, old, x), wins.any_nonzero().if_equal(0, place.value, column)
            code.table_at(out)[row] = place.value
    return code.compiled()


def _picks(code: Code) -> Iterator[tuple[Value, Value]]:
    """Gives the address of each row's picked number, and that of the row's number in the vector.

    The arguments are rows, columns, the matrix's two steps, the indices' step and the vector's, and then the addresses
    of the matrix, the indices, the vector, and an int64 that is set to 1 if an index is out of range.
    """
    rows, columns, row_step, column_step, index_step, vector_step = code.wholes(6)
    matrix, indices, vector, fault = code.addresses(4)
    has_failed = code.whole_variable()
    with code.vectors_of(1):
        for row in code.range(rows):
            index = code.table_at(indices)[row * index_step]
            column = index.at_least(0).at_most(columns - 1)
            has_failed.value = column.if_equal(index, has_failed.value, 1)
            yield matrix + row * row_step + column * column_step, vector + row * vector_step
    code.table_at(fault)[0] = code.table_at(fault)[0].at_least(has_failed.value)
