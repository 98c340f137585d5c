"""Workers as objects in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from trouper.errors import RunError, gpu_failure
from trouper.machine import one_thread, usable_cpus
from trouper.runtime.base import ANY_NODE, Future, Node, Process, Worker


@dataclass(frozen=True, eq=False)
class _Done(Future[Any]):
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
        self.ready: Future[Process] = _Done(Process.current())

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> _Done:
        try:
            values = [arg.result() if isinstance(arg, _Done) else arg for arg in args]
            return _Done(getattr(self._instance, method.__name__)(*values, **kwargs))
        except RunError as error:
            return _Done(error=error)
        except RuntimeError as error:
            if failure := gpu_failure(error):
                return _Done(error=failure)
            raise

    def call_for_two(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[_Done, _Done]:
        first, second = self.call_for_many(2, method, *args, **kwargs)
        return first, second

    def call_for_many(self, count: int, method: Callable[..., Any], *args: Any, **kwargs: Any) -> list[_Done]:
        done = self.call(method, *args, **kwargs)
        return [done] * count if done.error else [_Done(value) for value in done.value]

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

    def leaving_nodes(self) -> set[str]:
        return set()

    def prepare(self, longest_wait: float, variables: dict[str, str]) -> None:
        """Workers here have this process's variables, and can't be ended."""

    def is_stranded(self, worker: Worker[Any]) -> bool:
        return False

    def start(
        self,
        name: str,
        build: Callable[[], Any],
        *,
        cpus: float,
        gpus: float = 0,
        memory: int = 0,
        node: str = ANY_NODE,
    ) -> _InlineWorker:
        self._exits.enter_context(one_thread())
        self._workers.append(worker := _InlineWorker(name, build()))
        self._exits.callback(worker.close)
        return worker

    def stop(self, workers: Sequence[Worker[Any]] | None = None) -> None:
        for worker in [worker for worker in self._workers if workers is None or worker in workers]:
            worker.close()
            self._workers.remove(worker)

    def wait(self, futures: Sequence[Future[Any]], count: int, timeout: float | None) -> list[Future[Any]]:
        return list(futures[:count])

    def upcoming(self, future: Any) -> Any:
        return future

    def get(self, future: Any) -> Any:
        return future.result()


@contextmanager
def inline_runtime() -> Iterator[InlineRuntime]:
    with ExitStack() as exits:
        yield InlineRuntime(exits)
