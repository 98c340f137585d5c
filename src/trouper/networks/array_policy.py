"""A `Model`'s forward pass on NumPy's arrays, where its networks are plain MLPs.

At a shard's batch size torch spends more time on dispatch than on arithmetic, and importing it takes seconds.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from trouper.arrays import Array, Tree
from trouper.networks.acting import ActingPolicy
from trouper.networks.array_mlp import ArrayMlp, array_mlp
from trouper.networks.model_config import ModelConfig
from trouper.networks.settings import Body
from trouper.networks.standardising import shift_and_divisor
from trouper.spaces import Leaf
from trouper.weights import Weights

_ROWS_JOINED = 16  # since NumPy is slow along many short rows


class ArrayPolicy(ActingPolicy):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self._spaces, self._normalize = config.spaces, config.normalize
        super().__init__(config, weights)

    def _take_arrays(self) -> None:
        self._encoders = {leaf.name: self._encoder(i, leaf) for i, leaf in enumerate(self._spaces.inputs)}
        self._policy = self._network("policy", self._config.network.actor_body)

    def _outputs(self, observations: Tree, memory: Array) -> tuple[Array, Array]:
        return self._forward(self._policy, self._spaces.visible, observations), memory

    def _predictions(self, observations: Tree, memory: Array) -> Array:
        leaves = self._spaces.visible + self._spaces.privileged
        return self._forward(self._network("critic", self._config.network.critic_body), leaves, observations)[:, 0]

    def _forward(self, network: ArrayMlp, leaves: Sequence[Leaf], observations: Tree) -> Array:
        parts = [self._encoders[leaf.name](observations[leaf.name]) for leaf in leaves]
        return network(parts[0] if len(parts) == 1 else np.concatenate(parts, 1))

    def _network(self, name: str, body: Body) -> ArrayMlp:
        return array_mlp(self._arrays, name, body.activation, self._config.head.layer_norm, self._config.kernels)

    def _encoder(self, index: int, leaf: Leaf) -> Callable[[Array], Array]:
        size, moments = leaf.size, f"observation_moments.{index}"

        def one_hot(values: Array) -> Array:
            features = np.zeros((len(values), leaf.features), np.float32)
            elements, starts, widths, offsets = leaf.one_hots
            flat = values.reshape(-1, size).astype(np.int64)
            places = (flat[:, elements] - starts) % widths if leaf.embedded else flat - starts
            np.put_along_axis(features, places + offsets, 1, 1)
            return features

        def plain(values: Array) -> Array:
            return values.reshape(-1, size).astype(np.float32)

        if leaf.kind == "category":
            return one_hot
        if self._normalize.encoded(leaf).kind == "pixels":
            return lambda values: plain(values) / np.float32(leaf.scale)
        limit = self._normalize.limit(leaf) or np.inf
        if f"{moments}.mean" not in self._arrays:
            return plain if limit == np.inf else lambda values: plain(values).clip(-limit, limit)
        dtype = np.dtype(np.float32 if leaf.dtype in ("float32", "uint8") else np.float64)
        mean, deviation = (
            np.tile(own.astype(dtype), _ROWS_JOINED)
            for own in shift_and_divisor(leaf, self._arrays[f"{moments}.mean"], self._arrays[f"{moments}.variance"])
        )
        low, high = np.array(-limit, dtype), np.array(limit, dtype)

        def standardise(values: Array) -> Array:
            width = size * math.gcd(len(values), _ROWS_JOINED)
            features: Array = values.reshape(-1, width) - mean[:width]
            features /= deviation[:width]
            np.minimum(np.maximum(features, low, out=features), high, out=features)
            return features.reshape(-1, size).astype(np.float32, copy=False)

        return standardise
