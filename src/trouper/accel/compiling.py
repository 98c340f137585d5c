"""`compiled`: recording a gradient step once, and replaying it as kernels on a CPU or as a graph on a GPU."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from trouper.accel.arguments import Outline, filled, outline_of
from trouper.accel.program import Program
from trouper.accel.python_state import PythonState, Unwatched
from trouper.arrays import mapped
from trouper.devices.context import UpdateContext, current
from trouper.devices.recording import Unrecordable, is_recording, recording
from trouper.machine import usable_cpus

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

_MOST_RECORDINGS, _MOST_BYTES = 32, 2**31  # of one function
_MOST_CHANGES = 3  # in a row, after which the rest of the round is eager


class _Recording(NamedTuple):
    replay: Callable[..., list[Tensor]]
    results: Outline
    bytes: int = 0


def compiled(function: F) -> F:
    """Makes a gradient step quick, without changing what it means. Its results have no gradients.

    It is recorded once for each shape of its arguments, with its backward pass and its optimiser, and again whenever a
    Python value that it can reach has changed. It runs eagerly if it reads a tensor's value in Python.
    """
    return cast(F, function if isinstance(function, Compiled) else Compiled(function))


class Compiled(Unwatched):
    """A function with its recordings.

    Kernels round otherwise than torch does, so a resumed run must choose between them as the straight run did. That is
    why a recording has no effect until it is replayed, and why any decision that follows from earlier calls lasts only
    to the end of a round.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._state: PythonState | None = None
        self._roots: dict[int, Any] = {}
        self._recordings: dict[Outline, _Recording | None] = {}  # None for a call that must be eager
        self._context: UpdateContext | None = None
        self._round, self._changes = -1, 0
        self._graphs: Callable[..., list[Tensor]] | None = None
        self._has_explained = False

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"_compiled_{owner.__qualname__}_{name}"

    def __get__(self, instance: Any, owner: type | None = None) -> "Compiled":
        """Each instance has recordings of its own."""
        if instance is None:
            return self
        if self._name not in vars(instance):
            vars(instance)[self._name] = Compiled(MethodType(self._function, instance))
        return cast(Compiled, vars(instance)[self._name])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = current()
        if is_recording():
            return self._function(*args, **kwargs)
        if context.device.has_graphs or (context.kernels and context.device.place.type == "cpu"):
            tensors: list[Tensor] = []
            if found := self._find(context, (args, kwargs), tensors):
                return filled(found.results, iter(found.replay(*tensors)))
        return mapped(lambda x: x.detach() if isinstance(x, Tensor) else x, self._function(*args, **kwargs))

    def _find(self, context: UpdateContext, arguments: Any, tensors: list[Tensor]) -> _Recording | None:
        """Gives the recording for this call, or None if it must be eager. It also lists the arguments' tensors."""
        constants: list[Any] = []
        try:
            outline = outline_of(arguments, tensors, constants)
        except Unrecordable:
            return None
        if any(tensor.requires_grad for tensor in tensors) or not self._is_steady(context):
            return None
        key = outline, context.phase(), torch.is_grad_enabled()
        if key not in self._recordings:
            self._make_room()
            self._roots |= {id(own): own for own in constants if isinstance(own, torch.nn.Module)}
            self._recordings[key] = self._record(context, outline, tensors)
        return self._recordings[key]

    def _is_steady(self, context: UpdateContext) -> bool:
        """Drops the recordings if Python's state has changed, and says whether that is rare enough to go on."""
        is_new_round = context is not self._context or context.rounds != self._round
        if not is_new_round and self._changes >= _MOST_CHANGES:
            return False
        has_changed = context is not self._context or not (self._state and self._state.is_unchanged())
        if has_changed:
            self._recordings, self._graphs = {}, None
        self._context, self._round = context, context.rounds
        self._changes = self._changes + 1 if has_changed and not is_new_round else 0
        if self._changes >= _MOST_CHANGES:
            self._explain("a Python value that it can reach changes at every call")
        return self._changes < _MOST_CHANGES

    def _make_room(self) -> None:
        size = sum(own.bytes for own in self._recordings.values() if own)
        while self._recordings and (len(self._recordings) >= _MOST_RECORDINGS or size > _MOST_BYTES):
            oldest = self._recordings.pop(next(iter(self._recordings)))
            size -= oldest.bytes if oldest else 0

    def _record(self, context: UpdateContext, outline: Outline, tensors: list[Tensor]) -> _Recording | None:
        device, outputs, self._state = context.device, list[Tensor](), None
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        args, kwargs = filled(outline, iter(inputs))
        try:
            self._state = state = PythonState([self._function, *self._roots.values()])
            with device.keeping_generators(), recording(device.place) as steps:
                results = outline_of(self._function(*args, **kwargs), outputs, [])
            if state.has_drawn():
                raise Unrecordable("it draws random numbers from Python or NumPy, and not from torch")
            if device.has_graphs and not state.is_unchanged():  # A capture would run its Python again.
                raise Unrecordable("it changes a Python value")
        except Unrecordable as reason:
            if self._state:
                self._state.restore()
            self._explain(str(reason))
            return None
        if device.has_graphs:
            self._graphs = self._graphs or device.graphed(self._on_tensors)
            return _Recording(partial(self._graphs, _Key(outline, context.phase())), results)
        has_spare_cpu = context.team.size == 1 and torch.get_num_threads() == 1 and usable_cpus() > 1
        program = Program(steps, inputs, [output.detach() for output in outputs], 2 if has_spare_cpu else 1)
        return _Recording(program, results, program.bytes)

    def _on_tensors(self, key: "_Key", *tensors: Tensor) -> list[Tensor]:
        (args, kwargs), outputs = filled(key.arguments, iter(tensors)), list[Tensor]()
        outline_of(self._function(*args, **kwargs), outputs, [])
        return [output.detach() for output in outputs]

    def _explain(self, reason: str) -> None:
        if not self._has_explained:
            self._has_explained = True
            log.warning(f"{self._function.__qualname__} runs eagerly, which is slower, because {reason}")


@dataclass(frozen=True)
class _Key:
    """Tells one graph of a function from another. Unlike a tuple, it is not taken apart as an argument."""

    arguments: Outline
    phase: tuple[bool, ...]
