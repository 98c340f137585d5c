"""The learners of one job, and the sums that they agree on."""

import ipaddress
import os
import socket
import tempfile
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from typing import Any, Protocol

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from trouper.devices.recording import Instruction, is_recording, record
from trouper.devices.settings import Place
from trouper.errors import RunError, WorkerLost

_PATIENCE = timedelta(days=12)  # beyond any `rollout.timeout_s`: it is the runner that notices a loss
_TIME_TO_MEET = timedelta(minutes=2)


class Link(Protocol):
    def sum(self, tensor: Tensor) -> Tensor:
        """Of every learner's tensor, with the same bits for each. It may overwrite its argument."""


class Team:
    """Every learner must make the same calls in the same order. A team of one does nothing."""

    link: Link

    def __init__(self, rank: int = 0, size: int = 1, weight: float | None = None) -> None:
        """`weight` is this learner's part in a `mean`, if the parts aren't equal."""
        self.rank, self.size, self._weight = rank, size, weight or 1 / size

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self._all_reduce(tensor.detach().clone())

    def mean(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self._all_reduce(tensor.detach() * self._weight)

    def _all_reduce(self, own: Tensor) -> Tensor:
        if not is_recording():
            return self.link.sum(own)
        # The others may have nothing to record, so only the replay may communicate.
        record(Instruction(lambda: own.copy_(self.link.sum(own)), [own], [own], in_order=True))
        return own


ALONE = Team()


class Distributed:
    """Learners in processes of their own: NCCL between GPUs, and Gloo for tensors on the host."""

    def __init__(self, rank: int, size: int, address: str, folder: str | None) -> None:
        """`address` is the one that other nodes know this one by. Nothing listens on any other.

        `folder` is one that will be removed with the cluster.
        """
        self._rank, self._size, self._address, self._folder = rank, size, address, folder
        self._listener: int | None = None
        for name, addresses in psutil.net_if_addrs().items():
            if any(found.address == address for found in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)

    def host_meeting(self) -> Place:
        """On loopback, in a file: torch's store on TCP would ask a name server who its clients are."""
        if (address := ipaddress.ip_address(self._address)).is_loopback:
            descriptor, path = tempfile.mkstemp(dir=self._folder)
            os.close(descriptor)
            return path
        listener = socket.create_server(
            (self._address, 0), family=socket.AF_INET if address.version == 4 else socket.AF_INET6
        )
        port, self._listener = listener.getsockname()[1], listener.detach()
        return self._address, port

    def meet(self, place: Place, cuda: bool) -> None:
        stores: Any = dist  # which exports them without types
        try:
            if isinstance(place, str):
                store = stores.FileStore(place, self._size)
            else:
                store = stores.TCPStore(
                    *place, self._size, self._rank == 0, _TIME_TO_MEET, master_listen_fd=self._listener
                )
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if cuda else "gloo", None, _PATIENCE, self._size, self._rank, store
            )
        except RuntimeError as error:
            raise RunError(
                f"learner {self._rank} can't join the others at {place} ({error}); their nodes must "
                "reach each other on any port"
            ) from None

    def sum(self, tensor: Tensor) -> Tensor:
        try:
            if not tensor.is_cpu:
                dist.all_reduce(tensor)
                return tensor
            parts = [torch.empty_like(tensor) for _ in range(self._size)]
            dist.all_gather(parts, tensor)
        except RuntimeError as error:
            raise WorkerLost(
                f"learner {self._rank} lost the others: one crashed, was killed, or ran out of memory ({error})",
                "a learner",
            ) from None
        return sum_in_order(parts)


def sum_in_order(parts: Sequence[Tensor]) -> Tensor:
    """Sums by rank, so that threads and processes round alike. Gloo's own sum follows its ring."""
    return reduce(torch.add, parts)
