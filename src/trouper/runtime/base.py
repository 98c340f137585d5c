"""The little that training needs from whatever hosts its workers."""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast

from trouper.experience import Upcoming
from trouper.machine import cpu_kind

P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
W_co = TypeVar("W_co", covariant=True)


class Future(Generic[T_co]):
    """A result to come. Each runtime has a class of its own in this one's place."""


def awaited(future: Future[T]) -> T:
    """Marks a future that is the argument of a call. It arrives as its value, without visiting the caller."""
    return cast(T, future)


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
"""Where a worker may start, besides on a node that is named. Those for `EACH_NODE` go to the nodes in turn."""


class Worker(Protocol[W_co]):
    """A handle to an object that runs its calls one at a time, in the order in which they were made."""

    name: str
    ready: Future[Process]
    reserved: bool  # whether CPUs are set aside for it

    def call(self, method: Callable[Concatenate[W_co, P], T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Calls the object's method of this name, as in `actor.call(Actor.drop, 3)`."""

    def call_for_two(
        self, method: Callable[Concatenate[W_co, P], tuple[A, B]], *args: P.args, **kwargs: P.kwargs
    ) -> tuple[Future[A], Future[B]]:
        """Calls a method that returns a pair, whose halves go different ways."""

    def call_for_many(
        self, count: int, method: Callable[Concatenate[W_co, P], tuple[Any, ...]], *args: P.args, **kwargs: P.kwargs
    ) -> Sequence[Future[Any]]:
        """Does the same for a method that returns `count` values, which must be two or more."""


class Runtime(Protocol):
    def cpus(self) -> int:
        """How many the workers can share."""

    def nodes(self) -> list[Node]:
        """Those that have CPUs, and are staying."""

    def leaving_nodes(self) -> set[str]:
        """The ids of the other nodes that have said that they will go soon. No worker starts on them."""

    def start(
        self, name: str, build: Callable[[], T], *, cpus: float, gpus: float = 0, memory: int = 0, node: str = ANY_NODE
    ) -> Worker[T]:
        """Starts a worker, which calls `build` to make its object.

        It runs where this many CPUs, GPUs and bytes are free, and waits until they are. In a process of its own, it
        sees only the GPUs that it was given. While the cluster is smaller than it has been, no CPUs are reserved, since
        the workers that are left may hold them all.
        """

    def prepare(self, longest_wait: float, variables: dict[str, str]) -> None:
        """Workers get these environment variables, and one that is blocked for so long is not yet taken for frozen."""

    def is_stranded(self, worker: Worker[Any]) -> bool:
        """Whether the cluster has shrunk since it asked for its CPUs, so that it might wait for ever."""

    def stop(self, workers: Sequence[Worker[Any]] | None = None) -> None:
        """Ends these, or all. Each has a moment to close, if it still can."""

    def wait(self, futures: Sequence[Future[T]], count: int, timeout: float | None) -> list[Future[T]]:
        """Those that are done or failed, once `count` are or the time is up. Fetches no data."""

    def upcoming(self, future: Future[Any]) -> Upcoming:
        """An argument that doesn't hold up its call."""

    def get(self, future: Future[T]) -> T:
        """Waits for the value. A lost worker is a `WorkerLost`."""
