"""What a policy sees and does, as plain data that a checkpoint can hold without the env."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from trouper.arrays import Array, Tree

MASK = "mask"
"""The name of the legal-action mask in an observation tree."""

UNBOUNDED = 1e9  # A bound this large stands for "no limit", as float32's and int32's maxima do.


class Mismatch(ValueError):
    """A value breaks the space or the protocol that its env declared."""


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Leaf(_Frozen):
    """One array of an observation."""

    name: str
    path: tuple[str | int, ...]
    kind: Literal["real", "pixels", "binary", "category", "mask"]
    shape: tuple[int, ...]
    dtype: str
    in_info: bool = False
    starts: tuple[int, ...] = ()  # category: each element's first value
    sizes: tuple[int, ...] = ()  # category: each element's number of values

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def features(self) -> int:
        """How many inputs it gives the network."""
        return sum(self.sizes) if self.kind == "category" else self.size

    @cached_property
    def one_hot_offsets(self) -> Array:
        """Added to a category's elements, these give the positions of its ones."""
        offsets: Array = np.cumsum((0, *self.sizes[:-1])) - np.array(self.starts)
        return offsets

    def read(self, observation: Any, info: Mapping[str, Any], batch: tuple[int, ...] = ()) -> Array:
        """Picks this leaf out of what an env returned. Refuses what a cast or a broadcast would distort."""
        value: Any = info if self.in_info else observation
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            raise Mismatch(f"{self._label} is missing") from None
        shape = batch + self.shape
        if type(value) is np.ndarray and value.shape == shape and value.dtype == self.numpy_dtype:
            return value
        return self._convert(value, shape)

    def _convert(self, value: Any, shape: tuple[int, ...]) -> Array:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise Mismatch(f"{self._label} must be numbers of shape {shape}, but is {value!r:.80}")
        if array.shape != shape:
            if array.size != 1 or math.prod(shape) != 1:
                raise Mismatch(f"{self._label} has shape {array.shape}, but its space declares {shape}")
            array = array.reshape(shape)
        with np.errstate(all="ignore"):
            cast = array.astype(self.numpy_dtype)
        if self.numpy_dtype.kind != "f" and self.kind != "mask" and (lost := cast != array).any():
            raise Mismatch(
                f"{self._label} holds {array[lost].flat[0]}, but its space declares {self.dtype}; "
                "correct the space's dtype or the value"
            )
        return cast

    def find_fault(self, values: Array) -> tuple[int, str] | None:
        """The first row of a batch that the network can't take, and what is wrong with it."""
        if self.kind == "category":
            flat = values.reshape(len(values), self.size)
            good = (flat >= self.starts) & (flat < np.add(self.starts, self.sizes))
            problem = "outside its space"
        elif self.numpy_dtype.kind == "f":
            good = np.isfinite(values)
            problem = "non-finite"
        else:
            return None
        if np.count_nonzero(good) == good.size:
            return None
        row, column = np.argwhere(~good.reshape(len(values), -1))[0]
        return int(row), f"{self._label} is {problem} ({values[row].flat[column]})"

    @property
    def _label(self) -> str:
        return ("info" if self.in_info else "observation") + "".join(f"[{key!r}]" for key in self.path)


class Choices(_Frozen):
    """A Discrete action. The policy picks an index from 0."""

    kind: Literal["discrete"] = "discrete"
    size: int
    start: int = 0
    dtype: str = "int64"

    def to_env(self, actions: Array) -> Array:
        return (actions + self.start).astype(self.dtype, copy=False)


class Ranges(_Frozen):
    """A Box action. The policy's -1 and 1 map to each pair of finite bounds; others are only clipped."""

    kind: Literal["box"] = "box"
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float | None, ...]  # flattened; None is infinite, which JSON can't spell
    high: tuple[float | None, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def limits(self) -> tuple[Array, Array]:
        low = np.array([-np.inf if bound is None else bound for bound in self.low])
        return low, np.array([np.inf if bound is None else bound for bound in self.high])

    @property
    def bounded(self) -> Array:
        """Which dimensions have both bounds."""
        bounded: Array = np.abs(self.limits).max(0) < UNBOUNDED
        return bounded

    @cached_property
    def _mapping(self) -> tuple[Array, Array, Array, Array]:
        low, high = self.limits
        first, last = np.where(self.bounded, low, -1.0), np.where(self.bounded, high, 1.0)
        return (first + last) / 2, (last - first) / 2, low, high

    def to_env(self, actions: Array) -> Array:
        centre, reach, low, high = self._mapping
        values: Array = np.minimum(np.maximum(actions * reach + centre, low), high)
        if not self.dtype.startswith("float"):
            values = np.rint(values)
        return values.astype(self.dtype).reshape(len(actions), *self.shape)


class Spaces(_Frozen):
    """One env's observation leaves, the mask among them if it has one, and its action."""

    leaves: tuple[Leaf, ...]
    action: Choices | Ranges = Field(discriminator="kind")

    @cached_property
    def inputs(self) -> tuple[Leaf, ...]:
        """The leaves that the networks see."""
        return tuple(leaf for leaf in self.leaves if leaf.kind != "mask")

    @property
    def features(self) -> int:
        return sum(leaf.features for leaf in self.inputs)

    @property
    def observation_bytes(self) -> int:
        return sum(leaf.size * leaf.numpy_dtype.itemsize for leaf in self.leaves)

    def allocate(self, *batch: int) -> Tree:
        return {leaf.name: np.empty(batch + leaf.shape, leaf.numpy_dtype) for leaf in self.leaves}

    def find_fault(self, observations: Tree) -> tuple[int, str] | None:
        for leaf in self.inputs:
            if fault := leaf.find_fault(observations[leaf.name]):
                return fault
        return None


class Stacks(_Frozen):
    """The leaves that hold an env's last `depth` frames. Each can be read as [outer size, depth, inner size]."""

    depth: int = 1
    outer_sizes: dict[str, int] = {}

    def split(self, name: str, values: Array) -> Array:
        """From [N, ...] to [N, outer size, depth, inner size]."""
        outer = self.outer_sizes[name]
        return values.reshape(len(values), outer, self.depth, math.prod(values.shape[1:]) // outer // self.depth)

    def frame_shape(self, leaf: Leaf) -> tuple[int, ...]:
        """What each step adds to a leaf, which is all of one that is no stack."""
        outer = self.outer_sizes.get(leaf.name)
        return (outer, leaf.size // outer // self.depth) if outer else leaf.shape
