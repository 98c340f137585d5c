"""What a policy does, as plain data that a checkpoint can hold without the env.

A policy's actions are one array: [N] indices for `Choices`, and otherwise [N, columns] of float32, with the index of
every choice first and then the continuous dimensions. Its scores are laid out likewise, with a logit for each option.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from trouper.arrays import Array

Path = tuple[str | int, ...]
"""The keys that lead into a nested observation or action."""

UNBOUNDED = 1e9  # A bound this large stands for "no limit", as float32's and int32's maxima do.


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Choices(Frozen):
    """A Discrete action. The policy picks an index from 0."""

    kind: Literal["discrete"] = "discrete"
    size: int
    start: int = 0
    dtype: str = "int64"

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size,)

    def to_env(self, actions: Array) -> Array:
        return (actions.reshape(-1).astype(np.int64, copy=False) + self.start).astype(self.dtype, copy=False)

    def for_each_env(self, actions: Array) -> Sequence[Any]:
        return list(self.to_env(actions).tolist())


class MultiChoices(Frozen):
    """A MultiDiscrete action, or a MultiBinary one, whose elements each have two options."""

    kind: Literal["multi"] = "multi"
    shape: tuple[int, ...]
    sizes: tuple[int, ...]  # flattened, like the next
    starts: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def to_env(self, actions: Array) -> Array:
        values: Array = actions.astype(np.int64) + self.starts
        return values.astype(self.dtype).reshape(len(actions), *self.shape)

    def for_each_env(self, actions: Array) -> Sequence[Any]:
        return _rows(self.to_env(actions))


class Ranges(Frozen):
    """A Box action. The policy's -1 and 1 map to each pair of finite bounds; others are only clipped."""

    kind: Literal["box"] = "box"
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float | None, ...]  # flattened; None is infinite, which JSON can't spell
    high: tuple[float | None, ...]
    clip: float | None = None  # of the policy's own values

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def sizes(self) -> tuple[int, ...]:
        return ()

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
    def mapping(self) -> tuple[Array, Array, Array, Array]:
        """The centre and the reach that scale an action, and the limits that clip it."""
        low, high = self.limits
        first, last = np.where(self.bounded, low, -1.0), np.where(self.bounded, high, 1.0)
        centre, reach = (first + last) / 2, (last - first) / 2
        if self.clip:
            low, high = ((centre + side * reach).clip(low, high) for side in (-self.clip, self.clip))
        return centre, reach, low, high

    def to_env(self, actions: Array) -> Array:
        centre, reach, low, high = self.mapping
        values: Array = np.multiply(actions, reach, order="F")  # NumPy is slow along many short rows.
        np.minimum(np.maximum(np.add(values, centre, out=values), low, out=values), high, out=values)
        if not self.dtype.startswith("float"):
            values = np.rint(values)
        return values.astype(self.dtype, order="C").reshape(len(actions), *self.shape)

    def for_each_env(self, actions: Array) -> Sequence[Any]:
        return _rows(self.to_env(actions))


class Group(Frozen):
    """A Dict action, or a Tuple, which has no keys."""

    kind: Literal["group"] = "group"
    keys: tuple[str | int, ...] | None
    members: tuple["Action", ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for member in self.members for size in member.sizes)

    @property
    def size(self) -> int:
        return sum(member.size for member in self.members)

    def to_env(self, actions: Array) -> Any:
        return self.nest(iter([part.action.to_env(actions[:, part.columns]) for part in self._parts]))

    def for_each_env(self, actions: Array) -> Sequence[Any]:
        by_part = (part.action.for_each_env(actions[:, part.columns]) for part in self._parts)
        return [self.nest(iter(values)) for values in zip(*by_part, strict=True)]

    def nest(self, values: Iterator[Any]) -> Any:
        """Takes a value for each of its `parts`."""
        members = [member.nest(values) if isinstance(member, Group) else next(values) for member in self.members]
        return tuple(members) if self.keys is None else dict(zip(self.keys, members, strict=True))

    @cached_property
    def _parts(self) -> list["Part"]:
        return parts(self)


Action = Annotated[Choices | MultiChoices | Ranges | Group, Field(discriminator="kind")]
"""Each has `sizes`, the number of options of each choice, and `size`, the number of the policy's scores."""

Group.model_rebuild()


class Part(NamedTuple):
    path: Path
    action: Choices | MultiChoices | Ranges
    columns: slice  # of the policy's actions


def parts(action: Action) -> list[Part]:
    """The actions that aren't groups, in the order of their space."""
    found, choices, dimensions = [], 0, len(action.sizes)
    for path, leaf in _leaves(action, ()):
        if leaf.sizes:
            found.append(Part(path, leaf, slice(choices, choices := choices + len(leaf.sizes))))
        else:
            found.append(Part(path, leaf, slice(dimensions, dimensions := dimensions + leaf.size)))
    return found


def option_table(sizes: Sequence[int]) -> Array:
    """[choices, most options]: where each option's logit is among the scores. Padding points just past them."""
    options, column = np.arange(max(sizes, default=1)), np.array(sizes, np.int64)[:, None]
    return np.where(options < column, options + column.cumsum(0) - column, sum(sizes))


def describe_kind(action: Action) -> str:
    """As Gymnasium's users would say it."""
    names = {"discrete": "Discrete", "multi": "MultiDiscrete or MultiBinary", "box": "Box", "group": "a Dict or Tuple"}
    return names[action.kind]


def _leaves(action: Action, path: Path) -> Iterator[tuple[Path, Choices | MultiChoices | Ranges]]:
    if isinstance(action, Group):
        for key, member in zip(action.keys or range(len(action.members)), action.members, strict=True):
            yield from _leaves(member, (*path, key))
    else:
        yield path, action


def _rows(values: Array) -> list[Array]:
    return [values[i, ...] for i in range(len(values))]
