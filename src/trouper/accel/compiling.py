"""`compiled`: recording a gradient step once, and replaying it as kernels on a CPU or as a graph on a GPU."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, update_wrapper
from operator import is_
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from trouper.accel.arguments import Outline, filled, outline_of
from trouper.accel.program import Program
from trouper.accel.python_state import PythonState, Unwatched
from trouper.arrays import mapped
from trouper.devices.base import Device
from trouper.devices.context import UpdateContext, current
from trouper.devices.recording import Instruction, Operation, Unrecordable, is_recording, recording
from trouper.machine import usable_cpus

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

_MOST_RECORDINGS, _MOST_BYTES = 32, 2**31  # of one function
_MOST_CHANGES = 3  # in a row, after which the rest of the round is eager


class Recording(NamedTuple):
    replay: Callable[..., list[Tensor]]
    results: Outline
    changed: set[int]  # the ids of the tensors that it changes in place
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
        self._recordings: dict[Outline, Recording | None] = {}  # None for a call that must be eager
        self._context: UpdateContext | None = None
        self._round, self._changes = -1, 0
        self._seen: set[Outline] = set()  # in this round
        self._was_seen = False  # whether the last call's arguments were among those already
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
        context, tensors = current(), list[Tensor]()
        can_replay = context.device.has_graphs or (context.kernels and context.device.place.type == "cpu")
        if can_replay and not is_recording() and (found := self._find(context, (args, kwargs), tensors)):
            return filled(found.results, iter(found.replay(*tensors)))
        results = self._function(*args, **kwargs)
        return mapped(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, results)  # as a replay's are

    def recordings_ahead(self, arguments: tuple[Any, ...], updates: Iterable[int]) -> Iterator[Recording]:
        """Gives what calls with such arguments would replay on a CPU at these updates, for as far as that is known.

        A replay runs no Python, so if nothing else happens between those calls, one look at Python's state serves all.
        """
        context, state = current(), self._state
        if context is not self._context or context.rounds != self._round or self._changes >= _MOST_CHANGES:
            return
        outline = outline_of((arguments, {}), [], [])
        if outline in self._seen and self._recordings and state and state.is_unchanged():
            for number in updates:
                found = self._recordings.get(_key(context, outline, number))
                if not (found and isinstance(found.replay, Program)):
                    return
                yield found
                self._changes, self._was_seen = 0, True

    def _find(self, context: UpdateContext, arguments: Any, tensors: list[Tensor]) -> Recording | None:
        """Gives the recording for this call, or None if it must be eager. It also lists the arguments' tensors."""
        constants: list[Any] = []
        try:
            outline = outline_of(arguments, tensors, constants)
        except Unrecordable as reason:
            self._explain(str(reason))
            return None
        if any(tensor.requires_grad for tensor in tensors):
            self._explain("it is given a tensor that requires a gradient")
            return None
        if torch.is_inference_mode_enabled() or not self._is_steady(context, outline):
            return None
        if (key := _key(context, outline, context.updates)) not in self._recordings:
            self._make_room()
            self._roots |= {id(own): own for own in constants if isinstance(own, torch.nn.Module)}
            self._recordings[key] = self._record(context, outline, tensors)
        found = self._recordings[key]
        # A replay reads copies of its arguments, so it would miss its own change to one of them.
        if found and any(id(own) in found.changed or id(own._base) in found.changed for own in tensors):
            self._explain("it is given a tensor that it also changes")
            return None
        return found

    def _is_steady(self, context: UpdateContext, outline: Outline) -> bool:
        """Drops the recordings if Python's state has changed, and says whether that is rare enough to go on.

        A change doesn't count after the round's first call with such arguments, which may have filled a cache.
        """
        if context is not self._context or context.rounds != self._round:
            self._round, self._changes, self._seen, self._was_seen = context.rounds, 0, set(), False
        if self._changes >= _MOST_CHANGES:
            return False
        has_changed = context is not self._context or not (self._state and self._state.is_unchanged())
        if has_changed:
            self._context, self._recordings, self._graphs = context, {}, None
        self._changes = self._changes + 1 if has_changed and self._was_seen else 0
        self._was_seen = outline in self._seen
        if not self._was_seen and len(self._seen) < _MOST_RECORDINGS:
            self._seen.add(outline)
        if self._changes >= _MOST_CHANGES:
            self._explain("a Python value that it can reach changes at every call")
        return self._changes < _MOST_CHANGES

    def _make_room(self) -> None:
        size = sum(own.bytes for own in self._recordings.values() if own)
        while self._recordings and (len(self._recordings) >= _MOST_RECORDINGS or size > _MOST_BYTES):
            oldest = self._recordings.pop(next(iter(self._recordings)))
            size -= oldest.bytes if oldest else 0

    def _record(self, context: UpdateContext, outline: Outline, tensors: list[Tensor]) -> Recording | None:
        device, self._state = context.device, None
        inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        try:
            self._state = state = PythonState([self._function, *self._roots.values()])
            versions = [tensor._version for tensor in state.tensors]
            steps, results, outputs = self._trace(device, state, outline, inputs)
        except Unrecordable as reason:
            if self._state:
                self._state.restore()
            self._explain(str(reason))
            return None
        changed = {id(own) for own, version in zip(state.tensors, versions, strict=True) if own._version != version}
        if device.has_graphs:
            self._graphs = self._graphs or device.graphed(self._on_tensors)
            return Recording(partial(self._graphs, _Key(outline, context.phase(context.updates))), results, changed)
        has_spare_cpu = context.team.size == 1 and torch.get_num_threads() == 1 and usable_cpus() > 1
        program = Program(steps, inputs, outputs, 2 if has_spare_cpu else 1)
        return Recording(program, results, changed, program.bytes)

    def _trace(
        self, device: Device, state: PythonState, outline: Outline, inputs: list[Tensor]
    ) -> tuple[list[Operation | Instruction], Outline, list[Tensor]]:
        """Runs the function with no lasting effect on tensors. Gives its steps, and its results taken apart."""
        (args, kwargs), outputs, after = filled(outline, iter(inputs)), list[Tensor](), list[Tensor]()
        versions = [tensor._version for tensor in inputs]
        # A CUDA graph follows only the global generators.
        generators = device.global_generators() + ([] if device.has_graphs else state.torch_generators)
        with recording(device.place, generators) as steps:
            results = outline_of(self._function(*args, **kwargs), outputs, [])
            outputs = [output.detach().contiguous() for output in outputs]
        is_same = outline_of((args, kwargs), after, []) == outline and all(map(is_, after, inputs))
        if not is_same or versions != [tensor._version for tensor in inputs]:
            raise Unrecordable("it changes its arguments")
        if state.has_drawn():
            raise Unrecordable("it draws random numbers from Python or NumPy, and not from torch")
        if device.has_graphs and not state.is_unchanged():  # A capture would run its Python again.
            raise Unrecordable("it changes a Python value")
        return steps, results, outputs

    def _on_tensors(self, key: "_Key", *tensors: Tensor) -> list[Tensor]:
        (args, kwargs), outputs = filled(key.arguments, iter(tensors)), list[Tensor]()
        outline_of(self._function(*args, **kwargs), outputs, [])
        return [output.detach() for output in outputs]

    def _explain(self, reason: str) -> None:
        if reason and not self._has_explained:
            self._has_explained = True
            name = getattr(self._function, "__qualname__", "a function")
            log.warning(f"{name} runs eagerly, which is slower, because {reason}")


def _key(context: UpdateContext, outline: Outline, update: int) -> Outline:
    kind = "cpu" if context.device.place.type == "cpu" else "cuda"
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return outline, context.phase(update), torch.is_grad_enabled(), autocast


@dataclass(frozen=True)
class _Key:
    """Tells one graph of a function from another. Unlike a tuple, it is not taken apart as an argument."""

    arguments: Outline
    phase: tuple[bool, ...]
