"""One version of an MLP, on NumPy's arrays. Threads may share it."""

from collections.abc import Callable, Sequence
from itertools import count, takewhile

import numpy as np

from trouper.arrays import Array, Tree, aligned_copy
from trouper.kernels import dense
from trouper.kernels.code import this_cpu
from trouper.kernels.dense import Dense
from trouper.networks.settings import LAYER_NORM_FLOOR

ArrayMlp = Callable[[Array], Array]

_ROWS_AT_ONCE = 512  # so that their activations stay in the cache
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
}


def array_mlp(arrays: Tree, name: str, activation: str, layer_norm: bool) -> ArrayMlp:
    layers = takewhile(lambda layer: f"{layer}.bias" in arrays, (f"{name}.{i}" for i in count()))
    own = [arrays[f"{layer}.{part}"] for layer in layers for part in ("weight", "bias")]
    sizes = (own[0].shape[-1], *map(len, own[1::2]))
    shapes = [shape for pair in zip(sizes[1:], sizes, strict=False) for shape in (pair, pair[:1])]
    if [(array.shape, array.dtype) for array in own] != [(shape, np.dtype(np.float32)) for shape in shapes]:
        raise ValueError(f"the saved layers of the {name} don't fit together")
    shape = Dense(sizes, activation, LAYER_NORM_FLOOR if layer_norm else None, this_cpu())
    return (_Fused if shape.is_small else _Layered)(shape, own)


class _Fused:
    def __init__(self, shape: Dense, parameters: Sequence[Array]) -> None:
        self._shape, self._parameters, self._sizes = shape, parameters, shape.sizes
        self._kernel, room = dense.forward(shape), dense.room(shape)
        self._weights, self._kept = np.empty(room.weights, np.float32), room.kept(1, 1)
        self._place, self._addresses = self._weights.ctypes.data, [array.ctypes.data for array in parameters]
        self._kernel(1, 0, 1, 0, None, None, self._place, None, *self._addresses)

    def __call__(self, x: Array) -> Array:
        if x.shape[1:] != self._sizes[:1]:
            raise ValueError(f"the saved network takes {self._sizes[0]} features, not {x.shape[1]}")
        x, kept = np.ascontiguousarray(x, np.float32), np.empty(self._kept, np.float32)
        out = np.empty((len(x), self._sizes[-1]), np.float32)
        self._kernel(1, len(x), 0, 0, x.ctypes.data, out.ctypes.data, self._place, kept.ctypes.data, *self._addresses)
        return out

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has addresses of its own."""
        return _Fused, (self._shape, self._parameters)


class _Layered:
    def __init__(self, shape: Dense, parameters: Sequence[Array]) -> None:
        self._shape, self._biases = shape, parameters[1::2]
        self._weights = [aligned_copy(weight.T) for weight in parameters[::2]]

    def __call__(self, x: Array) -> Array:
        return np.concatenate([self._through(x[i : i + _ROWS_AT_ONCE]) for i in range(0, len(x) or 1, _ROWS_AT_ONCE)])

    def _through(self, x: Array) -> Array:
        for depth, (weight, bias) in enumerate(zip(self._weights, self._biases, strict=True)):
            if depth and self._shape.norm_floor:
                x -= x.mean(1, keepdims=True)
                x /= np.sqrt(np.square(x).mean(1, keepdims=True) + self._shape.norm_floor)
            x = (_ACTIVATIONS[self._shape.activation](x) if depth else x).dot(weight)
            x += bias
        return x
