"""The kernel for a whole MLP, on NumPy's arrays."""

from collections.abc import Sequence

import numpy as np

from trouper.accel.kernels import dense
from trouper.accel.kernels.compiler import this_cpu
from trouper.accel.kernels.dense import Dense
from trouper.arrays import Array


def kernel_mlp(
    sizes: tuple[int, ...], activation: str, norm_floor: float | None, parameters: Sequence[Array]
) -> "KernelMlp | None":
    """Gives None for a network that is too large for the kernel to be quicker."""
    shape = Dense(sizes, activation, norm_floor, this_cpu())
    return KernelMlp(shape, parameters) if shape.is_small else None


class KernelMlp:
    def __init__(self, shape: Dense, parameters: Sequence[Array]) -> None:
        self._shape, self._parameters, self._sizes = shape, parameters, shape.sizes
        self._kernel, room = dense.forward(shape), dense.room(shape)
        self._weights, self._kept = np.empty(room.weights, np.float32), room.kept(1, 1)
        self._place, self._addresses = self._weights.ctypes.data, [array.ctypes.data for array in parameters]
        self._kernel(1, 0, 1, 0, 0, 0, self._place, 0, *self._addresses)

    def __call__(self, x: Array) -> Array:
        if x.shape[1:] != self._sizes[:1]:
            raise ValueError(f"the saved network takes {self._sizes[0]} features, not {x.shape[1]}")
        x, kept = np.ascontiguousarray(x, np.float32), np.empty(self._kept, np.float32)
        out = np.empty((len(x), self._sizes[-1]), np.float32)
        self._kernel(1, len(x), 0, 0, x.ctypes.data, out.ctypes.data, self._place, kept.ctypes.data, *self._addresses)
        return out

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has addresses of its own."""
        return KernelMlp, (self._shape, self._parameters)
