"""Replaying a function as a CUDA graph, which launches all of its kernels at once."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trouper.arrays import mapped
from trouper.errors import RunError

_MOST_GRAPHS = 32  # of one function


class Graphed:
    """Keeps a graph for each combination of its arguments' shapes and of the values of those that aren't tensors.

    Python runs for the first two calls only. So the function must not read a tensor's value on the host, must
    change its state in place, and must take any number that varies as a tensor. It must not change its arguments.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._slots: dict[Hashable, Tensor] = {}  # that graphs read their arguments from, and share where they can
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any] | None] = {}

    def __call__(self, *arguments: Any) -> Any:
        if len(self._graphs) > _MOST_GRAPHS:
            self._slots, self._graphs, self._pool = {}, {}, torch.cuda.graph_pool_handle()
        key, arguments = self._fill_slots(arguments)
        if key not in self._graphs:
            self._graphs[key], results = None, self._warm_up(arguments)
        else:
            graph, results = self._graphs[key] = self._graphs[key] or self._capture(arguments)
            graph.replay()
        # The next replay overwrites them, and so may any other graph of the pool.
        return mapped(lambda x: x.clone() if isinstance(x, Tensor) else x, results)

    def _fill_slots(self, arguments: tuple[Any, ...]) -> tuple[Hashable, tuple[Any, ...]]:
        key: list[Hashable] = []
        pairs: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}

        def slot(value: Any) -> Any:
            if not isinstance(value, Tensor):
                key.append(value)
                return value
            key.append(name := (len(key), value.shape, value.dtype))
            if name not in self._slots:
                self._slots[name] = value.new_empty(value.shape)
            pairs.setdefault(value.dtype, []).append((self._slots[name], value))
            return self._slots[name]

        slots = mapped(slot, arguments)
        for alike in pairs.values():  # One kernel copies all of a dtype.
            torch._foreach_copy_([own for own, _ in alike], [given for _, given in alike])
        return tuple(key), slots

    def _warm_up(self, arguments: tuple[Any, ...]) -> Any:
        """A real call, on the stream that will be captured, so that libraries have set themselves up for it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            results = self._function(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return results

    def _capture(self, arguments: tuple[Any, ...]) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads, such as NCCL's and a simulator's, may go on using CUDA.
            with _undisturbed(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return graph, self._function(*arguments)
        except RuntimeError as error:
            cause = error.__context__ or error  # Ending a broken capture raises a second, vaguer error.
            message = f"capturing a CUDA graph failed ({cause}); set resources.graphs=false, in a new process"
            raise RunError(message) from error


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Around a capture. Freeing an earlier run's graph would break it, and would free its stream's cuBLAS workspace.

    With the workspaces dropped first, the graph makes its own in its pool, where nothing else frees it.
    """
    drop_workspaces = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    collecting = gc.isenabled()
    gc.disable()
    drop_workspaces()
    try:
        with torch.cuda.stream(torch.cuda.current_stream()):  # which a failed capture would not go back to
            yield
    finally:
        drop_workspaces()
        if collecting:
            gc.enable()
