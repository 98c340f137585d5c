"""Workers as objects in this process."""

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from trouper.errors import RunError
from trouper.machine import one_thread, usable_cpus
from trouper.runtime.base import ANY_NODE, Future, Node, Process, Worker


@dataclass(frozen=True, eq=False)
class _Done:
    """A failure waits here until its result is wanted, as it does on Ray."""

    value: Any = None
    error: RunError | None = None

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value

    def poll(self) -> Any:
        return self.value


class _InlineWorker:
    def __init__(self, name: str, instance: Any) -> None:
        self.name, self._instance = name, instance
        self.reserved = False
        self.ready: Future = _Done(Process.current())

    def call(self, method: str, *args: Any) -> _Done:
        try:
            values = [arg.result() if isinstance(arg, _Done) else arg for arg in args]
            return _Done(attrgetter(method)(self._instance)(*values))
        except RunError as error:
            return _Done(error=error)

    def call_for_two(self, method: str, *args: Any) -> tuple[Future, Future]:
        done = self.call(method, *args)
        return (done, done) if done.error else (_Done(done.value[0]), _Done(done.value[1]))

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            with suppress(Exception):  # It may be broken, which must not hide what broke it.
                instance.close()


class InlineRuntime:
    def __init__(self, exits: ExitStack) -> None:
        self._exits = exits
        self._workers: list[_InlineWorker] = []

    def cpus(self) -> int:
        return usable_cpus()

    def nodes(self) -> list[Node]:
        return []

    def prepare(self, longest_wait: float, variables: dict[str, str]) -> None:
        """Workers here have this process's variables, and can't be ended."""

    def is_stranded(self, worker: Worker) -> bool:
        return False

    def start(
        self, name: str, target: str, *args: Any, cpus: float, gpus: float = 0, memory: int = 0, node: str = ANY_NODE
    ) -> _InlineWorker:
        build = pkgutil.resolve_name(target)
        self._exits.enter_context(one_thread())  # after the import, to undo it for what that loaded too
        self._workers.append(worker := _InlineWorker(name, build(*args)))
        self._exits.callback(worker.close)
        return worker

    def stop(self, workers: Sequence[Worker] | None = None) -> None:
        for worker in [worker for worker in self._workers if workers is None or worker in workers]:
            worker.close()
            self._workers.remove(worker)

    def wait(self, futures: Sequence[Future], count: int, timeout: float | None) -> list[Future]:
        return list(futures[:count])

    def upcoming(self, future: Future) -> Future:
        return future

    def get(self, future: Future) -> Any:
        return future.result()


@contextmanager
def inline_runtime() -> Iterator[InlineRuntime]:
    with ExitStack() as exits:
        yield InlineRuntime(exits)
