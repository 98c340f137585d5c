"""What a policy sees, as plain data that a checkpoint can hold without the env."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from trouper.actions import Action, Choices, Frozen, Path, Ranges, parts
from trouper.arrays import Array, Tree, as_array

MASK = "mask"
"""The name of the legal-action mask in an observation tree."""

MASK_KEY = "action_mask"  # in an env's observation or info
ACHIEVED_GOAL, DESIRED_GOAL = "obs.achieved_goal", "obs.desired_goal"  # the leaves that hindsight replay needs


ENCODING = ("kind", "scale", "codes", "shared_axes", "keeps_flags", "embedded")
"""The fields of a leaf that a trained policy keeps, however a new run would choose them."""

MOST_ONE_HOT = 1024
_MODULI = (128, 127, 125, 123, 121, 119, 113, 109, 107, 103)


class OneHots(NamedTuple):
    """The one-hot vectors that a category's features are joined from. Each field has an entry for each vector."""

    elements: Array  # that it stands for
    starts: Array
    widths: Array
    offsets: Array  # of its first feature


class Mismatch(ValueError):
    """A value breaks the space or the protocol that its env declared."""


class Leaf(Frozen):
    """One array of an observation."""

    name: str
    path: Path
    kind: Literal["real", "pixels", "binary", "category", "mask"]
    shape: tuple[int, ...]
    dtype: str
    in_info: bool = False
    starts: tuple[int, ...] = ()  # category: each element's first value
    sizes: tuple[int, ...] = ()  # category: each element's number of values
    scale: float = 1.0  # pixels: what they are divided by
    pieces: tuple[Path, ...] = ()  # mask: where its parts are, if the env nests it as the action is nested
    channels: Literal["first", "last"] | None = None  # of a picture, which goes through a CNN
    entities: bool = False  # whether its rows are a set, which goes through attention. A row of zeros is padding.
    element: tuple["Leaf", ...] = ()  # of a Sequence: one entity's leaves, which make a row with a last column of 1
    stacked: bool = False  # of a Sequence: whether the env stacks its entities into arrays
    critic_only: bool = False
    codes: bool = False  # real: it is declared as pixels, and holds small integers
    shared_axes: tuple[int, ...] = ()  # real: those along which its elements share their running moments
    keeps_flags: bool = False  # real: an element that has only been 0 or 1 is not standardised
    embedded: bool = False  # category: an element with many values is written as a few remainders, each of them one-hot

    def changed(self, **fields: Any) -> "Leaf":
        return Leaf(**self.model_dump() | fields)

    def declared(self) -> dict[str, Any]:
        """What follows from the env's space, as opposed to how the networks take it."""
        return self.model_dump(exclude={*ENCODING, "channels", "entities", "critic_only"}) | {
            "kind": "pixels" if self.codes else self.kind,
            "scale": 255.0 if self.codes else self.scale,
        }

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def features(self) -> int:
        """How many inputs it gives the network."""
        return int(self.one_hots.widths.sum()) if self.kind == "category" else self.size

    @property
    def input_shape(self) -> tuple[int, ...]:
        """As an encoder gets it. Entities gain a column that says which are present."""
        if self.entities:
            return self.shape[0], self.shape[1] + 1
        return (self.features,) if self.kind == "category" or not self.shape else self.shape

    @cached_property
    def row(self) -> "Leaf":
        """What its running moments are of: one of its entities, or else itself."""
        return self.changed(shape=self.shape[1:], shared_axes=(), entities=False, element=()) if self.entities else self

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        """Its channels, of all frames together, and its height and width."""
        height, width = self.shape[-2:] if self.channels == "first" else self.shape[-3:-1]
        return self.size // height // width, height, width

    @cached_property
    def one_hots(self) -> OneHots:
        """An embedded element is written as its remainders, so the first layer adds one learned vector for each.

        That is a compositional embedding (Shi et al., 2020, arXiv:1909.02107). The moduli have no common factor and
        their product is at least the number of values, so no two values have the same remainders.
        """
        parts = []
        for element, (start, size) in enumerate(zip(self.starts, self.sizes, strict=True)):
            moduli: tuple[int, ...] = (size,)
            if self.embedded and size > MOST_ONE_HOT:
                moduli = next(_MODULI[:n] for n in range(len(_MODULI) + 1) if math.prod(_MODULI[:n]) >= size)
            parts += [(element, start, modulus) for modulus in moduli]
        elements, starts, widths = np.array(parts, np.int64).T
        return OneHots(elements, starts, widths, np.cumsum(widths) - widths)

    def find(self, observation: Any, info: Mapping[str, Any]) -> Any:
        try:
            return _walk(info if self.in_info else observation, self.path)
        except (LookupError, TypeError):
            raise Mismatch(f"{self.label} is missing") from None

    def pieces_of(self, mask: Any) -> list[Any]:
        """Of a mask that is nested as the action is."""
        return [_walk(mask, path) for path in self.pieces]

    def read(self, observation: Any, info: Mapping[str, Any], batch: tuple[int, ...] = ()) -> Array:
        """Picks this leaf out of what an env returned. Refuses what a cast or a broadcast would distort."""
        value, shape = self.find(observation, info) if self.path else observation, batch + self.shape
        if type(value) is np.ndarray and value.shape == shape and value.dtype == self.numpy_dtype:
            return value
        if self.element:
            padded = [self._padded(own) for own in value] if batch else self._padded(value)
            return self._convert(padded, shape)
        return self._convert(self._joined(value, batch) if self.kind == "mask" else value, shape)

    def _padded(self, sequence: Any) -> Array:
        """Gives a row for each of a Sequence's entities, and then rows of zeros."""
        rows, column = np.zeros(self.shape, self.numpy_dtype), 0
        try:
            count = len(self.element[0].find(sequence, {}) if self.stacked else sequence)
            if count > len(rows):
                raise Mismatch(f"it holds {count} entities, and env.max_entities is {len(rows)}; raise that")
            for leaf in self.element if count else ():
                each = leaf.read(sequence, {}, (count,)) if self.stacked else [leaf.read(own, {}) for own in sequence]
                rows[:count, column : column + leaf.features] = leaf.as_features(np.reshape(each, (count, -1)))
                column += leaf.features
        except (Mismatch, TypeError) as error:
            raise Mismatch(f"in the Sequence {self.label}: {error}") from None
        rows[:count, -1] = 1
        return rows

    def as_features(self, values: Array) -> Array:
        """Makes a category's values [N, size] one-hot, and leaves any others as they are."""
        if self.kind != "category":
            return values
        if fault := self.find_fault(values):
            raise Mismatch(fault[1])
        elements, starts, widths, offsets = self.one_hots
        features = np.zeros((len(values), self.features), np.float32)
        np.put_along_axis(features, (values.astype(np.int64)[:, elements] - starts) % widths + offsets, 1, 1)
        return features

    def _joined(self, mask: Any, batch: tuple[int, ...]) -> Any:
        """A mask in any of its forms, as one row for each env."""
        if not self.pieces and not (isinstance(mask, np.ndarray) and mask.dtype == object):
            return mask
        try:
            if isinstance(mask, np.ndarray) and mask.dtype != object:
                return mask.reshape(*batch, -1)
            if batch:
                masks = (_of_env(mask, env) for env in range(batch[0]))
                return [np.ones(self.shape) if own is None else self._joined(own, ()) for own in masks]
            nested = isinstance(mask, Mapping) or (isinstance(mask, tuple) and not np.isscalar(mask[0]))
            pieces = self.pieces_of(mask) if nested else [mask]
            return np.concatenate([np.concatenate([np.ravel(row) for row in piece]) for piece in pieces])
        except (LookupError, TypeError, ValueError):
            raise Mismatch(f"{self.label} must be flat, or nested as the action is, but is {mask!r:.80}") from None

    def _convert(self, value: Any, shape: tuple[int, ...]) -> Array:
        try:
            array = as_array(value)
        except (ValueError, TypeError, RuntimeError):
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise Mismatch(f"{self.label} must be numbers of shape {shape}, but is {value!r:.80}")
        if array.shape != shape:
            if array.size != 1 or math.prod(shape) != 1:
                need = "an entry for each option of the action makes" if self.kind == "mask" else "its space declares"
                raise Mismatch(f"{self.label} has shape {array.shape}, but {need} {shape}")
            array = array.reshape(shape)
        with np.errstate(all="ignore"):
            cast = array.astype(self.numpy_dtype)
        if self.numpy_dtype.kind != "f" and self.kind != "mask" and (lost := cast != array).any():
            raise Mismatch(
                f"{self.label} holds {array[lost].flat[0]}, but its space declares {self.dtype}; "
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
        return int(row), f"{self.label} is {problem} ({values[row].flat[column]})"

    @property
    def label(self) -> str:
        if self.kind == "mask":
            return MASK_KEY
        return ("info" if self.in_info else "observation") + "".join(f"[{key!r}]" for key in self.path)


def _walk(value: Any, path: Path) -> Any:
    for key in path:
        if isinstance(key, str) and hasattr(value, "ndim") and not getattr(value.dtype, "names", None):
            raise TypeError  # torch would first try the key as a list of indices, and warn
        value = value[key]
    return value


def _of_env(value: Any, env: int) -> Any:
    """Undoes Gymnasium's batching. None for an env that gave nothing."""
    if isinstance(value, Mapping):
        own = {key: _of_env(inner, env) for key, inner in value.items() if not str(key).startswith("_")}
        return None if any(inner is None for inner in own.values()) else own
    return tuple(_of_env(inner, env) for inner in value) if isinstance(value, tuple) else value[env]


def mask_leaf(action: Action, path: Path, in_info: bool) -> Leaf:
    """It has an entry for each option of each of the action's choices."""
    pieces = () if action.kind == "discrete" else tuple(part.path for part in parts(action) if part.action.sizes)
    return Leaf(
        name=MASK, path=path, kind="mask", shape=(sum(action.sizes),), dtype="bool", in_info=in_info, pieces=pieces
    )


class Spaces(Frozen):
    """One env's observation leaves, the mask among them if it has one, and its action."""

    leaves: tuple[Leaf, ...]
    action: Action

    @cached_property
    def inputs(self) -> tuple[Leaf, ...]:
        """The leaves that the networks see."""
        return tuple(leaf for leaf in self.leaves if leaf.kind != "mask")

    @cached_property
    def visible(self) -> tuple[Leaf, ...]:
        """The inputs that the policy sees."""
        return tuple(leaf for leaf in self.inputs if not leaf.critic_only)

    @property
    def privileged(self) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf in self.inputs if leaf.critic_only)

    @cached_property
    def has_mask_in_info(self) -> bool:
        return any(leaf.in_info for leaf in self.leaves)

    @property
    def pictures(self) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf in self.inputs if leaf.channels)

    @property
    def picture_size(self) -> int:
        """The number of elements in the largest picture, or 0 if there is none."""
        return max((leaf.size for leaf in self.pictures), default=0)

    @property
    def features(self) -> int:
        return sum(leaf.features for leaf in self.inputs)

    @property
    def columns(self) -> int:
        """Of a policy's action: one for each choice, and each continuous dimension."""
        return self.action.size - sum(self.action.sizes) + len(self.action.sizes)

    @property
    def observation_bytes(self) -> int:
        return sum(leaf.size * leaf.numpy_dtype.itemsize for leaf in self.leaves)

    def with_leaves(self, leaves: Iterable[Leaf]) -> "Spaces":
        return Spaces(leaves=tuple(leaves), action=self.action)

    def without_info_mask(self) -> "Spaces":
        return self.with_leaves(leaf for leaf in self.leaves if not leaf.in_info)

    def declared(self) -> list[Any]:
        """What follows from the env's spaces. A mask in its `info` doesn't, and no weight depends on it."""
        return [self.action.model_dump(), *(leaf.declared() for leaf in self.leaves if not leaf.in_info)]

    def encoded_like(self, trained: "Spaces") -> "Spaces":
        """Each leaf reaches the networks as the trained policy's leaf of its name did, if the two are of one kind."""
        theirs = {
            (leaf.name, leaf.declared()["kind"]): leaf.model_dump(include=set(ENCODING)) for leaf in trained.leaves
        }
        return self.with_leaves(
            leaf.changed(**theirs.get((leaf.name, leaf.declared()["kind"]), {})) for leaf in self.leaves
        )

    def allocate(self, *batch: int) -> Tree:
        return {leaf.name: np.empty(batch + leaf.shape, leaf.numpy_dtype) for leaf in self.leaves}

    def find_fault(self, observations: Tree) -> tuple[int, str] | None:
        for leaf in self.inputs:
            if leaf.name in observations and (fault := leaf.find_fault(observations[leaf.name])):
                return fault
        return None

    def can_act_in(self, other: "Spaces") -> bool:
        """Whether a policy with these spaces can play an agent that has the other's."""

        def needs(spaces: Spaces, leaves: tuple[Leaf, ...]) -> list[Any]:
            return [spaces.action.model_dump(), *(leaf.declared() for leaf in leaves)]

        names = {leaf.name for leaf in self.visible}
        return needs(self, self.visible) == needs(other, tuple(leaf for leaf in other.inputs if leaf.name in names))

    def nested(self, observations: Tree, row: int) -> Any:
        """One observation, as its env gave it. A Tuple comes back as a dict by position, and a mask flat."""

        def value_of(leaf: Leaf) -> Any:
            value = observations[leaf.name][row]
            return value.astype(np.int8) if leaf.kind == "mask" else value

        return self.nest(value_of)

    def nest(self, value_of: Callable[[Leaf], Any]) -> Any:
        """Puts a value for each leaf where the env's observation has that leaf."""
        root: dict[str | int, Any] = {}
        for leaf in (leaf for leaf in self.leaves if not leaf.in_info):
            place, (*keys, last) = root, ("", *leaf.path)
            for key in keys:
                place = place.setdefault(key, {})
            place[last] = value_of(leaf)
        return root[""]

    def action_from_env(self, action: Any) -> Array:
        """Undoes `to_env` for one action, as a row of columns. Raises `ValueError` for a choice that isn't there."""
        row: Array = self.actions_from_env(action, 1)[0]
        return row

    def actions_from_env(self, actions: Any, count: int) -> Array:
        """The same for several, each of whose parts is one array."""
        columns = np.empty((count, self.columns), np.float32)
        for part in parts(self.action):
            width = part.columns.stop - part.columns.start
            values = np.asarray(_walk(actions, part.path), float).reshape(count, width)
            if isinstance(own := part.action, Ranges):
                values = (values - own.mapping[0]) / np.where(own.mapping[1], own.mapping[1], 1)
            else:
                values = values - (own.start if isinstance(own, Choices) else own.starts)
            if not np.isfinite(values).all() or (
                own.sizes and ((values < 0) | (values >= own.sizes) | (values % 1 != 0)).any()
            ):
                raise ValueError
            columns[:, part.columns] = values
        return columns

    def stuck(self, masks: Array) -> Array:
        """Which of these masks leave some choice without an option."""
        return np.asarray(~np.logical_or.reduceat(masks, self._first_options, 1).all(1))

    @cached_property
    def _first_options(self) -> Array:
        return np.cumsum((0, *self.action.sizes[:-1]))


def random_actions(spaces: Spaces, observations: Tree, generator: np.random.Generator) -> Array:
    """As a policy gives them: uniform over the legal options, and between -1 and 1."""
    action = spaces.action
    draws = generator.uniform(-1, 1, (len(next(iter(observations.values()))), action.size))
    if MASK in observations:
        draws[:, : sum(action.sizes)][~observations[MASK]] = -2
    *choices, dimensions = np.split(draws, np.cumsum(action.sizes, dtype=int), 1)
    columns = np.column_stack([*(options.argmax(1) for options in choices), dimensions]).astype(np.float32)
    return columns[:, 0].astype(np.int64) if action.kind == "discrete" else columns


class Stacks(Frozen):
    """The leaves that hold an env's last `depth` frames. Each can be read as [outer size, depth, inner size]."""

    depth: int = 1
    outer_sizes: dict[str, int] = Field({})

    def split(self, name: str, values: Array) -> Array:
        """From [N, ...] to [N, outer size, depth, inner size]."""
        outer = self.outer_sizes[name]
        return values.reshape(len(values), outer, self.depth, math.prod(values.shape[1:]) // outer // self.depth)

    def frame_shape(self, leaf: Leaf) -> tuple[int, ...]:
        """What each step adds to a leaf, which is all of one that is no stack."""
        outer = self.outer_sizes.get(leaf.name)
        return (outer, leaf.size // outer // self.depth) if outer else leaf.shape
