"""The little that training needs from whatever hosts its workers."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Future = Any
"""A result to come. Passed as an argument of a call, it arrives as its value, without visiting the caller."""


@dataclass(frozen=True)
class Process:
    pid: int
    node: str

    @staticmethod
    def current() -> "Process":
        return Process(os.getpid(), socket.gethostname())


class Worker(Protocol):
    """An object that runs its calls one at a time, in the order in which they were made."""

    ready: Future  # of its `Process`

    def call(self, method: str, *args: Any) -> Future: ...

    def call_for_two(self, method: str, *args: Any) -> tuple[Future, Future]:
        """For a method that returns a pair, whose halves go different ways."""


class Runtime(Protocol):
    def cpus(self) -> int:
        """How many the workers can share."""

    def start(self, name: str, target: str, *args: Any, cpus: float, memory: int = 0) -> Worker:
        """Builds `target`, given as `module:Class` so that only the worker's process imports it.

        It runs where this many CPUs and bytes are free, and waits until they are.
        """

    def wait(self, futures: Sequence[Future], count: int, timeout: float | None) -> list[Future]:
        """Those that are done or failed, once `count` are or the time is up. Fetches no data."""

    def get(self, future: Future) -> Any:
        """Waits for the value. A lost worker is a `RunError`."""
