"""The little that training needs from whatever hosts its workers."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trouper.experience import Upcoming
from trouper.machine import cpu_kind

Future = Any
"""A result to come. Passed as an argument of a call, it arrives as its value, without visiting the caller."""


@dataclass(frozen=True)
class Process:
    pid: int
    node: str
    gpus: str | None  # its CUDA_VISIBLE_DEVICES
    address: str  # by which the cluster knows its node
    scratch: str | None  # the cluster's own temporary folder there
    node_id: str  # as in `Node`
    cpu: str  # its kind

    @staticmethod
    def current(address: str = "127.0.0.1", scratch: str | None = None, node_id: str = "") -> "Process":
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        return Process(os.getpid(), socket.gethostname(), gpus, address, scratch, node_id, cpu_kind())

    @property
    def shown(self) -> dict[str, Any]:
        return {"pid": self.pid, "node": self.node} | ({"gpus": self.gpus} if self.gpus is not None else {})


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    free_cpus: float


ANY_NODE, EACH_NODE = "any", "each"
"""Where a worker may start, besides on a node that is named. Those for `EACH_NODE` are dealt out in turn."""


class Worker(Protocol):
    """An object that runs its calls one at a time, in the order in which they were made."""

    name: str
    ready: Future  # of its `Process`
    reserved: bool  # whether CPUs are set aside for it

    def call(self, method: str, *args: Any) -> Future:
        """`method` may be dotted, to reach a part of the worker."""

    def call_for_two(self, method: str, *args: Any) -> tuple[Future, Future]:
        """For a method that returns a pair, whose halves go different ways."""


class Runtime(Protocol):
    def cpus(self) -> int:
        """How many the workers can share."""

    def nodes(self) -> list[Node]:
        """Those that have CPUs."""

    def start(
        self, name: str, target: str, *args: Any, cpus: float, gpus: float = 0, memory: int = 0, node: str = ANY_NODE
    ) -> Worker:
        """Builds `target`, given as `module:Class` so that only the worker's process imports it.

        It runs where this many CPUs, GPUs and bytes are free, and waits until they are. In a process of its own, it
        sees only the GPUs that it was given. While the cluster is smaller than it has been, no CPUs are reserved, since
        the workers that are left may hold them all.
        """

    def prepare(self, longest_wait: float, variables: dict[str, str]) -> None:
        """Workers get these environment variables, and one that is blocked for so long is not yet taken for frozen."""

    def is_stranded(self, worker: Worker) -> bool:
        """Whether the cluster has shrunk since it asked for its CPUs, so that it might wait for ever."""

    def stop(self, workers: Sequence[Worker] | None = None) -> None:
        """Ends these, or all. Each has a moment to close, if it still can."""

    def wait(self, futures: Sequence[Future], count: int, timeout: float | None) -> list[Future]:
        """Those that are done or failed, once `count` are or the time is up. Fetches no data."""

    def upcoming(self, future: Future) -> Upcoming:
        """An argument that doesn't hold up its call."""

    def get(self, future: Future) -> Any:
        """Waits for the value. A lost worker is a `WorkerLost`."""
