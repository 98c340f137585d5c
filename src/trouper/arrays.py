"""Names for the array containers that every layer passes around."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

Tree = dict[str, Array]
"""Named arrays. A nested observation is flattened to names such as `obs.arm.angle`."""

State = dict[str, Any]
"""What a checkpoint can hold: dicts with text keys, lists, arrays, and JSON's scalars."""

ALIGNMENT = 64
"""Bytes. BLAS kernels choose their summation order by address, so operands start on this boundary."""


def aligned_copy(array: Array) -> Array:
    """A writable, contiguous copy that starts on an `ALIGNMENT` boundary."""
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
