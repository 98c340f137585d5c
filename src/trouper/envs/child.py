"""Other processes that run functions for this one, and end when this one does.

Usage: python -m trouper.envs.child DESCRIPTOR
"""

import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import cloudpickle

from trouper.arrays import mapped
from trouper.errors import JobError
from trouper.spaces import Mismatch

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")  # as an actor has
_PACKAGE = Path(__file__).parents[1]


class ChildFailed(Exception):
    """The function raised an exception, whose traceback this holds, or the process ended."""


class Remote(ABC):
    """Another process, which answers calls in the order in which they were started.

    Each function's first argument is a dict that lasts as long as the process.
    """

    pid: int  # It leads a session of its own, where a terminal's Ctrl-C doesn't reach it.

    def __init__(self, end: socket.socket) -> None:
        self.connection = Connection(end.detach())
        self._unanswered = 0
        self._status: int | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered)

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        data = pickle.dumps((function, args))
        self._unanswered += 1
        with suppress(OSError):  # `result` reports that the process has ended.
            self.connection.send_bytes(data)

    def result(self) -> Any:
        try:
            data = self.connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            raise ChildFailed(f"the env's own process ended with status {self._status}") from None
        self._unanswered -= 1
        value, error = pickle.loads(data)
        if error:
            raise error
        return value

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        self.start(function, *args)
        return self.result()

    def close(self) -> None:
        """It also ends the processes that this one has started, such as a simulator's."""
        if not self.connection.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self.connection.close()
            self._status = self._reap()

    @abstractmethod
    def _reap(self) -> int | None:
        """Waits for the process to end, and gives its exit status if that can be had."""


class Child(Remote):
    """A new interpreter."""

    def __init__(self, hash_seed: int | None = None, quiet: bool = False) -> None:
        ours, theirs = socket.socketpair()
        output = subprocess.DEVNULL if quiet else None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,  # which closes when this process ends, however it does
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ONE_THREAD, **({"PYTHONHASHSEED": str(hash_seed)} if hash_seed else {})},
                start_new_session=True,
            )
        super().__init__(ours)
        self.pid = self._process.pid

    def _reap(self) -> int:
        self._process.communicate()
        return self._process.returncode


class Fork(Remote):
    """A copy of a `Child` that has only imported libraries, so that it starts at once and shares their memory.

    That child lasts as long as any of its copies.
    """

    _parent: ClassVar[Child | None] = None
    _counts: ClassVar[Counter[Child]] = Counter()

    def __init__(self, modules: Iterable[str]) -> None:
        if not Fork._parent or Fork._parent.is_busy or Fork._parent.connection.closed:
            Fork._parent = Child()
        self._own_parent, (ours, theirs) = Fork._parent, socket.socketpair()
        with theirs:
            self._own_parent.start(_fork, list(modules))
            with suppress(OSError):
                send_handle(self._own_parent.connection, theirs.fileno(), self._own_parent.pid)
        super().__init__(ours)
        self.pid = self._own_parent.result()
        Fork._counts[self._own_parent] += 1

    def _reap(self) -> int | None:
        parent, status = self._own_parent, None
        with suppress(ChildFailed):
            status = None if parent.is_busy else parent.call(_wait, self.pid)
        Fork._counts[parent] -= 1
        if not Fork._counts[parent]:
            del Fork._counts[parent]
            parent.close()
        return status


def _fork(memory: dict[str, Any], modules: list[str]) -> int:
    descriptor = recv_handle(memory["connection"])
    for module in modules:
        with suppress(ImportError):
            importlib.import_module(module)
    if not (pid := os.fork()):
        os.setsid()
        memory["connection"].close()
        serve(descriptor, memory["pipe"])
    os.close(descriptor)
    return pid


def _wait(memory: dict[str, Any], pid: int) -> int:
    with suppress(ProcessLookupError):  # It may not have had a session of its own yet.
        os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _answer(memory: dict[str, Any], request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        return _pickled(function(memory, *args))
    except (Mismatch, JobError) as error:
        return pickle.dumps((None, error))
    except BaseException as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if _PACKAGE not in Path(frame[0]).parents
        ]
        lines = ["in the env's own process:\n", *traceback.format_list(frames), *traceback.format_exception_only(error)]
        return pickle.dumps((None, ChildFailed("".join(lines).rstrip())))


def _pickled(value: Any) -> bytes:
    """An env's `info` may hold anything. What can't be sent is no number, so it is left out."""

    def sendable(part: Any) -> Any:
        with suppress(Exception):
            cloudpickle.dumps(part)
            return part
        return None

    try:
        data: bytes = cloudpickle.dumps((value, None))
    except Exception:
        data = cloudpickle.dumps((mapped(sendable, value), None))
    return data


def _end_with_the_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


def serve(descriptor: int, pipe: int) -> NoReturn:
    threading.Thread(target=_end_with_the_parent, args=[pipe], daemon=True).start()
    os.set_inheritable(descriptor, False)
    memory = {"connection": (connection := Connection(descriptor)), "pipe": pipe}
    with suppress(EOFError, OSError):
        while True:
            answer = _answer(memory, connection.recv_bytes())
            sys.stdout.flush()  # It will be killed rather than exit.
            connection.send_bytes(answer)
    os.killpg(0, signal.SIGKILL)
    raise SystemExit


if __name__ == "__main__":
    from trouper.envs import child  # under its own name, by which the parent knows its exceptions

    from_the_parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    child.serve(int(sys.argv[1]), from_the_parent)
