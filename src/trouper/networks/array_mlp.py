"""One version of an MLP, on NumPy's arrays. Threads may share it."""

from collections.abc import Callable, Sequence
from itertools import count, takewhile

import numpy as np

from trouper.accel.constants import ERF_COEFFICIENTS, ERF_SCALE, LEAKY_SLOPE, SELU_ALPHA, SELU_SCALE
from trouper.arrays import Array, Tree, aligned_copy
from trouper.networks.settings import LAYER_NORM_FLOOR

ArrayMlp = Callable[[Array], Array]

_VALUES_AT_ONCE, _LEAST_ROWS = 2**15, 128  # More activations would leave the cache, and fault in new pages.


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _gelu(x: Array) -> Array:
    t = 1 / (1 + ERF_SCALE * 0.5**0.5 * np.abs(x))
    tail = 0.5 * np.exp(-0.5 * x * x) * sum(own * t**power for power, own in enumerate(ERF_COEFFICIENTS, 1))
    outputs: Array = x * np.where(x < 0, tail, 1 - tail)
    return outputs


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
    "leaky_relu": lambda x: np.maximum(x, LEAKY_SLOPE * x, out=x),
    "elu": _elu,
    "selu": lambda x: SELU_SCALE * _elu(x, SELU_ALPHA),
    "silu": lambda x: x * (0.5 + 0.5 * np.tanh(0.5 * x)),
    "gelu": _gelu,
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}


def array_mlp(arrays: Tree, name: str, activation: str, layer_norm: bool, kernels: bool) -> ArrayMlp:
    """Gives the network whose layers are named so among the arrays, as a kernel or else in NumPy's operations."""
    layers = takewhile(lambda layer: f"{layer}.bias" in arrays, (f"{name}.{i}" for i in count()))
    own = [arrays[f"{layer}.{part}"] for layer in layers for part in ("weight", "bias")]
    sizes = (own[0].shape[-1], *map(len, own[1::2]))
    shapes = [shape for pair in zip(sizes[1:], sizes, strict=False) for shape in (pair, pair[:1])]
    if [(array.shape, array.dtype) for array in own] != [(shape, np.dtype(np.float32)) for shape in shapes]:
        raise ValueError(f"the saved layers of the {name} don't fit together")
    if kernels:
        from trouper.accel.array_mlp import kernel_mlp  # which loads LLVM

        if network := kernel_mlp(sizes, activation, LAYER_NORM_FLOOR if layer_norm else None, own):
            return network
    return _NumpyMlp(own, activation, layer_norm)


class _NumpyMlp:
    def __init__(self, parameters: Sequence[Array], activation: str, layer_norm: bool) -> None:
        self._weights, self._biases = [aligned_copy(weight.T) for weight in parameters[::2]], parameters[1::2]
        self._activation, self._layer_norm = activation, layer_norm
        self._rows_at_once = max(_LEAST_ROWS, _VALUES_AT_ONCE // max(map(len, self._biases)))

    def __call__(self, x: Array) -> Array:
        rows = self._rows_at_once
        if len(x) <= rows:
            return self._through(x)
        return np.concatenate([self._through(x[i : i + rows]) for i in range(0, len(x), rows)])

    def _through(self, x: Array) -> Array:
        for depth, (weight, bias) in enumerate(zip(self._weights, self._biases, strict=True)):
            if depth and self._layer_norm:
                x -= x.mean(1, keepdims=True)
                x /= np.sqrt(np.square(x).mean(1, keepdims=True) + LAYER_NORM_FLOOR)
            x = (_ACTIVATIONS[self._activation](x) if depth else x).dot(weight)
            x += bias
        return x
