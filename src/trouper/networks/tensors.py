"""Copying arrays into torch's own memory: how Ray aligned an array must not reach the arithmetic."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trouper.arrays import Array

_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "float64"}  # torch can't index or join these


def empty_for(array: Array, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, _WIDER.get(array.dtype.name, array.dtype.name)))


def concatenate(arrays: Sequence[Array], axis: int) -> Tensor:
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    joined = empty_for(arrays[0], shape)
    np.concatenate(arrays, axis, out=joined.numpy())
    return joined
