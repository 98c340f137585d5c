"""Kernels that call other kernels, copy memory, and pass signals between threads."""

from trouper.accel.kernels.caching import cached
from trouper.accel.kernels.code import Code
from trouper.accel.kernels.compiler import Cpu, Kernel

_TRIES = 2000  # without sleeping, which take about as long as waking a thread does
_SLEEP_MICROSECONDS = 10_000


@cached
def calls(cpu: Cpu) -> Kernel:
    """Gives kernel(count, table). Each row of the table holds the address of a C function, and three arguments.

    A function that takes fewer ignores the rest.
    """
    code = Code(cpu)
    (count,), (start,) = code.wholes(1), code.addresses(1)
    table = code.table_at(start)
    for first in code.range(count * 4, 4):
        code.call(*(table[first + place] for place in range(4)))
    return code.compiled()


@cached
def wait(cpu: Cpu) -> Kernel:
    """Gives kernel(acquire, lock, abandoned), which returns once it has the lock or the int64 `abandoned` is set.

    `acquire` is the address of `PyThread_acquire_lock_timed`.
    """
    code = Code(cpu)
    (acquire, lock), (abandoned,) = code.wholes(2), code.addresses(1)
    for tries in code.while_nonzero(counter := code.whole_variable(1)):
        has_lock = code.call(acquire, lock, tries.if_below(_TRIES, 0, _SLEEP_MICROSECONDS), 0)
        counter.value = (has_lock + code.table_at(abandoned)[0]).if_equal(0, tries + 1, 0)
    return code.compiled()
