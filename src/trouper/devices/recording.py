"""Recording the operations of a function, with their effects undone, so that they can be replayed without Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trouper.arrays import mapped

# These reach a tensor's values or gradients without an operation that could be recorded.
_HIDDEN_ACCESS = {
    *(Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.__array__, Tensor.__dlpack__, Tensor.__deepcopy__),
    *(Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__),
    *(Tensor.__repr__, Tensor.__format__, Tensor.backward, torch.autograd.backward),
    Tensor.data.__set__,  # type: ignore[attr-defined]
    Tensor.grad.__get__,  # type: ignore[union-attr]
    Tensor.grad.__set__,  # type: ignore[union-attr]
}
# These do so with the tensors in a list that they are given.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
# The first three move a tensor's memory. The others' results have shapes that the arguments' shapes don't decide.
_UNREPEATABLE = {"resize_", "resize_as_", "set_", "mkldnn_rnn_layer", "_cudnn_rnn", "_pack_padded_sequence"}
# These change their running statistics, although their schemas don't say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}

_recorder: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)


class Unrecordable(BaseException):
    """The function must run eagerly, for the reason given. It is no `Exception`, so that no user's code catches it."""


class EagerOnly:
    """The base of an argument that is known to need Python, so that running eagerly deserves no warning."""


@dataclass(frozen=True)
class Unread:
    """A number in an argument that may change from call to call, as long as the function doesn't read it."""

    _value: int = field(compare=False)

    def read(self, name: str) -> int:
        if is_recording():
            raise Unrecordable(f"it reads {name}, which a schedule can replace")
        return self._value


@dataclass(frozen=True)
class Operation:
    """One call of a torch operator. Its tensors keep the memory that the call used."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]
    written: list[Tensor]  # among its arguments

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket.__name__)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags


@dataclass(frozen=True)
class Instruction:
    """One step of a replay, with the memory that it touches."""

    run: Callable[[], object]
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    seconds: float = 0.0  # a rough estimate, which decides only which thread runs it
    in_order: bool = False  # Random draws and all-reduces keep their order among themselves.
    check: Callable[[], None] | None = None  # raises, after a replay, what a kernel could not


def is_recording() -> bool:
    return _recorder.get() is not None


def record(instruction: Instruction) -> None:
    """Adds work that torch doesn't see to the recording, if one is being made."""
    if recorder := _recorder.get():
        recorder.steps.append(instruction)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Leaves operations out of the recording, such as those that make a tensor which outlives it."""
    token = _recorder.set(None)
    try:
        yield
    finally:
        _recorder.reset(token)


@contextmanager
def recording(device: torch.device, generators: Sequence[torch.Generator]) -> Iterator[list[Operation | Instruction]]:
    """Gives the list of steps as it grows. Afterwards, these generators and all earlier tensors are as they were.

    Raises:
        Unrecordable: The code reads a tensor's value in Python, or its shapes depend on its data.
    """
    token = _recorder.set(recorder := _Recorder(device, generators))
    try:
        with _HiddenAccessCheck(), recorder:
            yield recorder.steps
        recorder.require_undisturbed_generators()
    finally:
        _recorder.reset(token)
        for undo in reversed(recorder.undoing):
            undo()


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, list | tuple):
        return [tensor for inner in nest for tensor in tensors_in(inner)]
    if isinstance(nest, dict):
        return tensors_in(list(nest.values()))
    return [nest] if isinstance(nest, Tensor) else []


class _HiddenAccessCheck(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HIDDEN_ACCESS and is_recording():
            raise Unrecordable(f"it uses a tensor's {getattr(func, '__self__', func).__name__}")
        if is_recording() and _reads_arguments(func, [*args, *(kwargs or {}).values()]):
            raise Unrecordable(f"it gives {func.__name__} tensors to read as numbers")
        return (_one_hot if func is torch.nn.functional.one_hot else func)(*args, **(kwargs or {}))


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """On a CPU, torch's own reads the indices to check them. `scatter` checks them too."""
    if num_classes < 1 or input.dtype != torch.int64:
        return torch.nn.functional.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input[..., None], 1)


def _reads_arguments(func: Any, arguments: list[Any]) -> bool:
    if func in _CONSTRUCTORS:
        return bool(tensors_in([own for own in arguments if isinstance(own, list | tuple)]))
    return func in (torch.tensor_split, Tensor.tensor_split) and len(tensors_in(arguments)) > 1


class _Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device, generators: Sequence[torch.Generator]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._generators = device, generators
        self._states = [generator.get_state() for generator in generators]  # as the last random operation left them
        self._new_storages: dict[int, object] = {}  # Each is held, so that no other storage takes its identity.
        self.steps: list[Operation | Instruction] = []
        self.undoing: list[Callable[[], object]] = [
            partial(generator.set_state, state) for generator, state in zip(generators, self._states, strict=True)
        ]

    def require_undisturbed_generators(self) -> None:
        with unrecorded():
            if not all(
                torch.equal(own.get_state(), old) for own, old in zip(self._generators, self._states, strict=True)
            ):
                raise Unrecordable("it seeds a generator")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would spend two seconds on importing its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_recording():
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # in which an operator that may copy is not told apart from a view
            raise Unrecordable("it uses inference_mode, which no_grad can replace")
        if func is torch.ops.aten.lift_fresh.default:
            if not args[0].untyped_storage().resizable():
                raise Unrecordable("it shares a NumPy array's memory")
            func = torch.ops.aten.clone.default  # Each replay needs a literal tensor as it was written.
        _refuse_host_reads(func, args)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = _written(func, args, kwargs)
        for tensor in written:
            if _storage(tensor) not in self._new_storages:
                self.undoing.append(partial(tensor.detach().copy_, tensor.clone()))
        results = (
            self._draw(func, args, kwargs) if torch.Tag.nondeterministic_seeded in func.tags else func(*args, **kwargs)
        )
        for tensor in tensors_in((args, kwargs, results)):
            if tensor.device != self._device or tensor.layout != torch.strided:
                raise Unrecordable(f"it gives {func} a tensor that is sparse or on another device")
        # An alias keeps its shape, even if the original is later transposed or squeezed in place.
        aliases = mapped(_alias, (args, kwargs, tensors_in(results), written))
        self.steps.append(Operation(func, *aliases))
        given = set(map(_storage, tensors_in((args, kwargs))))
        self._new_storages |= {
            _storage(own): own.untyped_storage() for own in tensors_in(results) if _storage(own) not in given
        }
        return results

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [own for own in (*args, *kwargs.values()) if isinstance(own, torch.Generator)]
        if any(own._cdata not in [known._cdata for known in self._generators] for own in given):  # type: ignore[attr-defined]
            raise Unrecordable("it draws from a generator that a replay can't use")
        self.require_undisturbed_generators()
        results = func(*args, **kwargs)
        self._states = [generator.get_state() for generator in self._generators]
        return results


def _storage(tensor: Tensor) -> int:
    identity: int = tensor.untyped_storage()._cdata
    return identity


def _alias(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _refuse_host_reads(func: Any, args: Any) -> None:
    name = func.overloadpacket.__name__
    if torch.Tag.data_dependent_output in func.tags:
        raise Unrecordable("it reads a tensor's value in Python")
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        varies = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    else:
        varies = torch.Tag.dynamic_output_shape in func.tags
    if varies:
        raise Unrecordable(f"it uses {name}, which gives a shape that depends on the data")
    if func.namespace == "profiler":  # which torch's optimisers call first
        raise Unrecordable("it uses torch's profiler or one of its optimisers, which trouper.optim.Adam can replace")
    if func.namespace != "aten" or name in _UNREPEATABLE:
        raise Unrecordable(f"it uses {func}")


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    if func.overloadpacket.__name__ in _BATCH_NORMS:
        names += ["running_mean", "running_var"]
    return tensors_in([given.get(name) for name in names])
