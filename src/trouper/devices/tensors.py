"""Small tools for tensors: making them from arrays, and indexing them with no wait for their device."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from trouper.arrays import Array

LARGE_BYTES = 16 * 2**20
"""A round with more observations than this is worked on in parts, so that no step makes a whole copy of them."""

_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "float64"}  # torch can't index or join these


def wide_enough(dtype: np.dtype[np.generic]) -> str:
    return _WIDER.get(dtype.name, dtype.name)


def torch_dtype(dtype: np.dtype[np.generic]) -> torch.dtype:
    found: torch.dtype = getattr(torch, wide_enough(dtype))
    return found


def borrowed(array: Array) -> Tensor:
    """A view to copy from. It may be read-only, and how Ray aligned it must not reach the arithmetic."""
    array = array.astype(wide_enough(array.dtype), copy=False)
    if not array.flags.writeable:  # torch would warn of it
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def nth_true(flags: Tensor, ranks: Tensor) -> Tensor:
    """Gives the places [N, 2] in flags [T, B] of those true ones that `nonzero` would give at these ranks.

    Unlike `nonzero`, it doesn't wait for the device. A rank that none has gives some place within the flags.
    """
    flat = torch.searchsorted(flags.flatten().cumsum(0), ranks, right=True).clamp_(max=flags.numel() - 1)
    return torch.stack([flat // flags.shape[1], flat % flags.shape[1]], 1)
