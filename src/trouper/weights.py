"""A version of a policy, as it travels between workers."""

import hashlib
import json
import math
from dataclasses import dataclass, field

import numpy as np

from trouper.arrays import ALIGNMENT, Array, Tree, aligned_copy


@dataclass(frozen=True)
class Probe:
    """A few observations, and what the learner's policy makes of them. An actor checks that its own agrees."""

    observations: Tree
    memory: Array
    outputs: Array


@dataclass(frozen=True)
class Weights:
    """Parameters and normalisers in one flat array. Version v is the result of v rounds of learning."""

    version: int
    layout: tuple[tuple[str, str, tuple[int, ...], int], ...]  # name, dtype, shape, offset
    data: Array
    probes: dict[str, Probe] = field(default_factory=dict)  # by the start of their policy's names; never stored

    @staticmethod
    def pack(version: int, arrays: Tree, probes: dict[str, Probe] | None = None) -> "Weights":
        layout, end = [], 0
        for name, array in sorted(arrays.items()):
            layout.append((name, array.dtype.name, array.shape, end))
            end += array.nbytes + -array.nbytes % ALIGNMENT
        data = np.zeros(end, np.uint8)
        for name, dtype, shape, offset in layout:
            np.ndarray(shape, dtype, data, offset)[...] = arrays[name]
        return Weights(version, tuple(layout), data, probes or {})

    def unpack(self) -> Tree:
        """Private copies, each aligned however this object was received."""
        data = aligned_copy(self.data)
        return {name: np.ndarray(shape, dtype, data, offset) for name, dtype, shape, offset in self.layout}

    def part(self, prefix: str) -> "Weights":
        """A copy of the arrays whose names start so, under the rest of their names. They lie side by side."""
        chosen = [entry for entry in self.layout if entry[0].startswith(prefix)]
        if not chosen:
            return Weights(self.version, (), self.data[:0].copy())
        start, (_, dtype, shape, last) = chosen[0][3], chosen[-1]
        layout = tuple((name.removeprefix(prefix), kind, sizes, offset - start) for name, kind, sizes, offset in chosen)
        data = self.data[start : last + math.prod(shape) * np.dtype(dtype).itemsize].copy()
        probes = {name.removeprefix(prefix): own for name, own in self.probes.items() if name.startswith(prefix)}
        return Weights(self.version, layout, data, probes)

    def array(self, name: str) -> Array:
        return self.part(name).unpack()[""]

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for name, array in self.unpack().items():
            digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
            digest.update(array.tobytes())
        return digest.hexdigest()
