"""Names for the array containers that every layer passes around."""

import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import numpy.typing as npt

T = TypeVar("T")

Array = npt.NDArray[Any]

Tree = dict[str, Array]
"""Named arrays. A nested observation is flattened to names such as `obs.arm.angle`."""

State = dict[str, Any]
"""What a checkpoint can hold: dicts with text keys, lists, arrays, and JSON's scalars."""

ALIGNMENT = 64
"""Bytes. BLAS kernels choose their summation order by address, so operands start on this boundary."""


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A contiguous array that starts on an `ALIGNMENT` boundary."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def mapped(change: Callable[[Any], Any], nest: T) -> T:
    """A copy of nested dicts, lists and tuples, with `change` applied to everything else in them."""
    copy: Any
    if isinstance(nest, dict):
        copy = {key: mapped(change, inner) for key, inner in nest.items()}
    elif isinstance(nest, list | tuple):
        copy = getattr(nest, "_make", type(nest))([mapped(change, inner) for inner in nest])
    else:
        copy = change(nest)
    return cast(T, copy)


def on_host(nest: Any) -> Any:
    """With a NumPy copy of each tensor. It waits for their device, and doesn't import torch."""
    return mapped(lambda x: x.detach().to("cpu", copy=True).numpy() if is_tensor(x) else x, nest)


def as_array(value: Any) -> Array:
    """`np.asarray`, which also takes tensors that have a gradient or are on a GPU."""
    if is_tensor(value):
        value = value.detach().cpu()
        return np.asarray(value.float() if value.is_floating_point() and value.element_size() < 4 else value)
    if isinstance(value, list | tuple) and any(map(is_tensor, value)):
        return np.array([as_array(item) for item in value])
    return np.asarray(value)


def as_number(value: Any) -> Any:
    """Gives the one number in a scalar, an array or a tensor."""
    return value if type(value) is float else as_array(value).item()


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def along(values: Array, like: Array) -> Array:
    """Gives the values further axes of size 1, so that they broadcast over the last axes of `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))
