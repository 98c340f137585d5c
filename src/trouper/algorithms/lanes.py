"""Running two independent computations at once."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.machine import usable_cpus

T = TypeVar("T")

WORTHWHILE_FROM = 2**23  # multiplications; below this, waking a thread and sharing the interpreter cost more


class Lanes:
    """Gives the same results with or without its second thread, unlike the threads of BLAS.

    It can therefore follow the machine, where `resources.threads` must be fixed by the job.
    """

    def __init__(self, device: Device, team: Team, thread_safe: bool = True) -> None:
        """A user's module may keep state in its forward pass, so work that shares one is not `thread_safe`.

        A GPU has no use for the thread, and a team's sums must be made in one order.
        """
        self._helper = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self._spare_cpu = thread_safe and device.place.type == "cpu" and team.size == 1 and usable_cpus() > 1

    def start(self, work: Callable[[], T], multiplications: int) -> Future[T]:
        """Runs `work` beside the caller or else at once, and always after the work that was started before it.

        `multiplications` is roughly the size of one of the networks' forward passes.
        """
        if self._spare_cpu and multiplications >= WORTHWHILE_FROM and torch.get_num_threads() == 1:
            return self._helper.submit(work)
        done: Future[T] = Future()
        done.set_result(work())
        return done
