"""Running two independent computations at once."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from trouper.machine import usable_cpus

T = TypeVar("T")
U = TypeVar("U")

WORTHWHILE_FROM = 2**22  # multiplications; below this, the two threads mostly wait for the interpreter's lock


class Lanes:
    """Gives the same results with or without its second thread, unlike the threads of BLAS.

    It can therefore follow the machine, where `resources.threads` must be fixed by the job.
    """

    def __init__(self) -> None:
        self._helper = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self._spare_cpu = usable_cpus() > 1

    def both(self, first: Callable[[], T], second: Callable[[], U], multiplications: int) -> tuple[T, U]:
        """`multiplications` is roughly the size of either one's forward pass."""
        if not self._spare_cpu or multiplications < WORTHWHILE_FROM or torch.get_num_threads() > 1:
            return first(), second()
        beside = self._helper.submit(second)
        return first(), beside.result()
