"""`ActorCritic`'s forward pass in NumPy.

At a shard's batch size torch spends more time on dispatch than on arithmetic, and importing it takes seconds.
"""

import math
from collections.abc import Callable
from itertools import count, takewhile

import numpy as np

from trouper.arrays import Array, Tree, aligned_copy
from trouper.networks.settings import ILLEGAL_LOGIT, OBSERVATION_CLIP, VARIANCE_FLOOR, NetworkSettings
from trouper.spaces import MASK, Leaf, Spaces
from trouper.weights import Weights

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
}


class ArrayPolicy:
    """One version of the weights. Methods take raw observations [N, ...]."""

    def __init__(self, spaces: Spaces, network: NetworkSettings, weights: Weights) -> None:
        self.version = weights.version
        self._arrays = weights.unpack()
        self._spaces = spaces
        self._activation = _ACTIVATIONS[network.activation]
        self._encoders = [(leaf.name, self._encoder(i, leaf)) for i, leaf in enumerate(spaces.inputs)]
        self._policy = self._layers("policy")
        self._log_std = self._arrays.get("log_std")

    def outputs(self, observations: Tree) -> Array:
        """Logits with the mask applied, or the means of Box actions: [N, size]."""
        outputs = self._forward(self._policy, observations)
        if MASK in observations:
            outputs[~observations[MASK]] = ILLEGAL_LOGIT
        return outputs

    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        """What turns `choose(outputs + noise)` into a sample. A whole fragment's can be drawn at once."""
        shape = (*batch, self._spaces.action.size)
        if self._log_std is None:
            return generator.gumbel(size=shape).astype(np.float32)
        scaled: Array = generator.standard_normal(shape, np.float32) * np.exp(self._log_std)
        return scaled

    def choose(self, outputs: Array) -> Array:
        """The most likely actions."""
        return outputs.argmax(-1) if self._log_std is None else outputs

    def log_probs(self, outputs: Array, actions: Array) -> Array:
        if self._log_std is None:
            return np.take_along_axis(log_softmax(outputs), actions[..., None], -1)[..., 0]
        distances = np.square((actions - outputs) * np.exp(-self._log_std)).sum(-1)
        densities: Array = -0.5 * distances - (self._log_std + 0.5 * math.log(2 * math.pi)).sum()
        return densities

    def values(self, observations: Tree) -> Array:
        """The critic's estimates, in the env's own reward units."""
        predictions = self._forward(self._layers("critic"), observations)[:, 0]
        values: Array = predictions * self._deviation("value_moments") + self._arrays["value_moments.mean"]
        return values * self._deviation("return_moments")

    def _forward(self, layers: list[tuple[Array, Array]], observations: Tree) -> Array:
        parts = [encode(observations[name]) for name, encode in self._encoders]
        x = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        for depth, (weight, bias) in enumerate(layers):
            x = np.dot(self._activation(x) if depth else x, weight)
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


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    log_probs: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return log_probs
