"""Recording the operations of a function, with their effects undone, so that they can be replayed without Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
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
    *(Tensor.__repr__, Tensor.__format__, Tensor.backward, torch.autograd.backward),
    Tensor.data.__set__,  # type: ignore[attr-defined]
    Tensor.grad.__get__,  # type: ignore[union-attr]
}
# The first three move a tensor's memory. The recurrent kernels keep a workspace that depends on autograd's mode.
_UNREPEATABLE = {"resize_", "resize_as_", "set_", "mkldnn_rnn_layer", "_cudnn_rnn"}
# These change their running statistics, although their schemas don't say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}

_recorder: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)


class Unrecordable(BaseException):
    """The function must run eagerly, for the reason given. It is no `Exception`, so that no user's code catches it."""


@dataclass(frozen=True)
class Operation:
    """One call of a torch operator. Its tensors keep the memory that the call used."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]
    written: list[Tensor]  # among its arguments


@dataclass(frozen=True)
class Instruction:
    """One step of a replay, with the memory that it touches."""

    run: Callable[[], object]
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    seconds: float = 0.0  # a rough estimate, which decides only which thread runs it
    in_order: bool = False  # Random draws and all-reduces keep their order among themselves.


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
def recording(device: torch.device) -> Iterator[list[Operation | Instruction]]:
    """Gives the list of steps as it grows. Afterwards, every tensor that was changed in place is as it was before.

    Raises:
        Unrecordable: The code reads a tensor's value in Python, or its shapes depend on its data.
    """
    token = _recorder.set(recorder := _Recorder(device))
    try:
        with _HiddenAccessCheck(), recorder:
            yield recorder.steps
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
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.steps: list[Operation | Instruction] = []
        self.undoing: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would spend two seconds on importing its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_recording() and func is torch.ops.aten.lift_fresh.default:
            if not args[0].untyped_storage().resizable():
                raise Unrecordable("it shares a NumPy array's memory")
            func = torch.ops.aten.clone.default  # Each replay needs a literal tensor as it was written.
        if not is_recording() or func.is_view:
            return func(*args, **kwargs)
        _refuse_host_reads(func, args)
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = _written(func, args, kwargs)
        for tensor in written:
            self.undoing.append(partial(tensor.detach().copy_, tensor.clone()))
        if generator := kwargs.get("generator"):
            self.undoing.append(partial(generator.set_state, generator.get_state()))
        results = func(*args, **kwargs)
        for tensor in tensors_in((args, kwargs, results)):
            if tensor.device != self._device or tensor.layout != torch.strided:
                raise Unrecordable(f"it gives {func} a tensor that is sparse or on another device")
        # An alias keeps its shape, even if the original is later transposed or squeezed in place.
        aliases = mapped(_alias, (args, kwargs, tensors_in(results), written))
        self.steps.append(Operation(func, *aliases))
        return results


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
    if func.namespace != "aten" or name in _UNREPEATABLE:
        raise Unrecordable(f"it uses {func}")


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    if func.overloadpacket.__name__ in _BATCH_NORMS:
        names += ["running_mean", "running_var"]
    return tensors_in([given.get(name) for name in names])
