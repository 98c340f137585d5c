"""A `Model`'s forward pass in NumPy.

At a shard's batch size torch spends more time on dispatch than on arithmetic, and importing it takes seconds.
"""

from collections.abc import Callable
from itertools import count, takewhile

import numpy as np

from trouper.arrays import Array, Tree, aligned_copy
from trouper.networks.heads import Head, make_head
from trouper.networks.settings import (
    ILLEGAL_LOGIT,
    LAYER_NORM_FLOOR,
    OBSERVATION_CLIP,
    VARIANCE_FLOOR,
    HeadSettings,
    NetworkSettings,
)
from trouper.spaces import MASK, Leaf, Spaces
from trouper.weights import Weights

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
}


class ArrayPolicy:
    """One version of the weights. Methods take raw observations [N, ...]."""

    def __init__(self, spaces: Spaces, network: NetworkSettings, head: HeadSettings, weights: Weights) -> None:
        self.version = weights.version
        self._arrays = weights.unpack()
        self._head_settings = head
        self._activation = _ACTIVATIONS[network.activation]
        self._encoders = [(leaf.name, self._encoder(i, leaf)) for i, leaf in enumerate(spaces.inputs)]
        self._policy = self._layers("policy")
        self._head = self.head()

    def head(self, epsilon_power: float = 1.0) -> Head:
        """What turns `scores` into actions."""
        return make_head(self._head_settings, self._arrays, epsilon_power)

    def scores(self, observations: Tree) -> Array:
        """The policy's outputs [N, ...], with the mask applied."""
        scores = self._head.scores(self._forward(self._policy, observations))
        if MASK in observations:
            scores[~observations[MASK]] = ILLEGAL_LOGIT
        return scores

    def values(self, observations: Tree) -> Array:
        """The critic's estimates, in the env's own reward units."""
        if "critic.0.weight" not in self._arrays:
            raise ValueError("only the policies of ppo and impala have a value; this one learned from replay")
        predictions = self._forward(self._layers("critic"), observations)[:, 0]
        values: Array = predictions * self._deviation("value_moments") + self._arrays["value_moments.mean"]
        return values * self._deviation("return_moments")

    def _forward(self, layers: list[tuple[Array, Array]], observations: Tree) -> Array:
        parts = [encode(observations[name]) for name, encode in self._encoders]
        x = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        for depth, (weight, bias) in enumerate(layers):
            if depth:
                x = self._activation(_layer_norm(x) if self._head_settings.layer_norm else x)
            x = np.dot(x, weight)
            x += bias
        return x

    def _layers(self, network: str) -> list[tuple[Array, Array]]:
        arrays = self._arrays
        names = takewhile(lambda name: f"{name}.bias" in arrays, (f"{network}.{i}" for i in count()))
        return [(aligned_copy(arrays[f"{name}.weight"].T), arrays[f"{name}.bias"]) for name in names]

    def _deviation(self, moments: str) -> Array:
        deviation: Array = np.sqrt(self._arrays[f"{moments}.variance"] + VARIANCE_FLOOR)
        return deviation

    def _encoder(self, index: int, leaf: Leaf) -> Callable[[Array], Array]:
        size, moments = leaf.size, f"observation_moments.{index}"

        def one_hot(values: Array) -> Array:
            features = np.zeros((len(values), leaf.features), np.float32)
            np.put_along_axis(features, values.reshape(-1, size).astype(np.int64) + leaf.one_hot_offsets, 1, 1)
            return features

        if leaf.kind == "category":
            return one_hot
        if leaf.kind == "pixels":
            return lambda values: values.reshape(-1, size) / np.float32(255)
        if f"{moments}.mean" not in self._arrays:
            return lambda values: values.reshape(-1, size).astype(np.float32)
        dtype = np.dtype(np.float32 if leaf.dtype == "float32" else np.float64)
        mean, deviation = self._arrays[f"{moments}.mean"].astype(dtype), self._deviation(moments).astype(dtype)
        low, high = np.array(-OBSERVATION_CLIP, dtype), np.array(OBSERVATION_CLIP, dtype)

        def standardise(values: Array) -> Array:
            features: Array = (values.reshape(-1, size) - mean) / deviation
            np.minimum(np.maximum(features, low, out=features), high, out=features)
            return features.astype(np.float32, copy=False)

        return standardise


def _layer_norm(x: Array) -> Array:
    x -= x.mean(1, keepdims=True)
    x /= np.sqrt(np.square(x).mean(1, keepdims=True) + LAYER_NORM_FLOOR)
    return x
