"""The job's `env` section."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trouper.actions import UNBOUNDED
from trouper.objects import is_placeholder
from trouper.settings import (
    AnyCase,
    BoolOrAuto,
    Count,
    Kwargs,
    NamedSection,
    Positive,
    Section,
    as_list,
    can_be_imported,
)

# Each with the module of `trouper.envs` that has its `maker`.
TENSOR_SOURCES = {
    "tensor": "tensor.classic",
    "brax": "tensor.jax_envs",
    "vmas": "tensor.vmas_envs",
    "mjlab": "tensor.mjlab_envs",
}
SOURCES = {**TENSOR_SOURCES, "pettingzoo": "games.zoo", "openspiel": "games.spiel", "minari": "playback"}


def _low_and_high(given: Any) -> Any:
    """A reach, a pair, or {low, high}, as a pair. Each half is a number, or one for each dimension."""
    if given is None:
        return None
    if isinstance(given, dict) and given.keys() == {"low", "high"}:
        given = given["low"], given["high"]
    elif isinstance(given, int | float) and not isinstance(given, bool):
        given = -given, given
    with suppress(TypeError, ValueError, OverflowError):
        low, high = (np.array(half, float) for half in (given if isinstance(given, list | tuple) else ()))
        if (low < high).all() and low.size and high.size and max(np.abs(low).max(), np.abs(high).max()) < UNBOUNDED:
            return low.tolist(), high.tolist()
    raise ValueError("must be [low, high], such as [-1, 1] or [[0, -5], [1, 20]], finite and with low below high")


def _wrapper_name(name: str) -> str:
    """`gymnasium.wrappers.TimeLimit`, as other libraries write it, is `gymnasium.wrappers:TimeLimit`."""
    name = name.strip() if ":" in name else ":".join(name.strip().rsplit(".", 1))
    if not (name.isidentifier() or can_be_imported(name)):
        raise ValueError("must be one of Gymnasium's wrappers, or module:name")
    return name


class WrapperSettings(NamedSection):
    name: Annotated[str, AfterValidator(_wrapper_name)]
    """One of `gymnasium.wrappers`, or `module:name`."""
    kwargs: Kwargs = Field({})
    """Its arguments after the env."""


Source = Annotated[
    Literal["gymnasium", "envpool", "pettingzoo", "openspiel", "tensor", "brax", "vmas", "mjlab", "minari"], AnyCase
]
Wrappers = Annotated[tuple[WrapperSettings, ...], BeforeValidator(as_list), Field(max_length=64)]


class EnvOverlay(Section):
    """Keys that are laid over the job's `env`."""

    id: Annotated[str, Field(min_length=1)] | None = None
    """With an id or a factory, it is another env, which takes none of the keys of the job's."""
    factory: str | None = None
    """As in `env`."""
    source: Source | None = None
    """As in `env`."""
    kwargs: Kwargs | None = None
    """They are merged into the env's."""
    wrappers: Wrappers | None = None
    """They replace the env's, so `[]` takes those off."""
    batched: bool | None = None
    """As in `env`."""
    native: bool | None = None
    """As in `env`."""
    isolated: BoolOrAuto | None = None
    """As in `env`."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"id": value.strip()} if isinstance(value, str) else value


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    nested = (key for key in base.keys() & over.keys() if isinstance(base[key], dict) and isinstance(over[key], dict))
    return base | over | {key: _merged(base[key], over[key]) for key in nested}


class EnvSettings(Section):
    id: Annotated[str, Field(min_length=1)] | None = None
    """The env's id, as its `source` [names it](environments.md#naming-an-env)."""
    factory: str | None = None
    """A class or a function that gives the env, as `module:name`, in place of an id."""
    source: Source = "gymnasium"
    """The library that the id belongs to. See [tensor envs](tensor-envs.md), [several agents](agents.md) and
    [datasets](offline.md#the-env)."""
    kwargs: Kwargs = Field({})
    """The env's arguments."""
    wrappers: Wrappers = ()
    """[Wrappers](environments.md#wrappers), the innermost first."""
    batched: bool = False
    """The factory takes `num_envs`, and gives a vector or tensor env."""
    native: bool = True
    """Uses an id's own vector form, where it has one."""
    isolated: BoolOrAuto = "auto"
    """Gives each copy [a process of its own](own-envs.md#outside-simulators). `auto` does so where copies in one
    process are seen to disturb each other."""
    action_bounds: Annotated[tuple[Any, Any] | None, BeforeValidator(_low_and_high)] = None
    """[The range](environments.md#spaces) of Box actions to use, within the env's own."""
    action_clip: Positive | None = None
    """Clips the policy's own values to ± this, before they are mapped to the bounds."""
    max_entities: Annotated[Count, Field(le=4096)] | None = None
    """The length that each [Sequence in the observation](networks.md#entities) is padded to."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"id": value.strip()} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if (self.id is None) == (self.factory is None):
            raise ValueError("needs either an id, such as CartPole-v1, or a factory, such as my_envs:make")
        if self.factory is not None and not all(self.factory.partition(":")):
            raise ValueError("its factory must be written module:name, such as my_envs:make")
        if self.source != "gymnasium" and self.factory:
            raise ValueError(f"source {self.source} takes an id, and no factory; for a factory, leave the source out")
        if self.batched and self.id:
            raise ValueError("batched applies to a factory; an id's vector form is found by itself")
        return self

    def acting_as(self, other: "EnvSettings") -> Self:
        """With the limits on the spaces of another env that the same policy plays, unless it has its own."""
        return self.defaulting(**{key: getattr(other, key) for key in ("action_bounds", "action_clip", "max_entities")})

    def under(self, overlay: "EnvOverlay") -> "EnvSettings":
        """Raises `ValidationError` if the two make no env."""
        given = {key: value for key, value in overlay if value is not None}
        if given.keys() & {"id", "factory"}:
            return EnvSettings(**given).acting_as(self)
        return EnvSettings(**dict(self) | given | {"kwargs": _merged(self.kwargs, overlay.kwargs or {})})

    @property
    def name(self) -> str:
        return self.id or self.factory or ""

    @property
    def module(self) -> str:
        """The module to import first, or "" for an id that needs none."""
        return self.name.partition(":")[0] if ":" in self.name and not is_placeholder(self.name) else ""

    @property
    def may_give_tensors(self) -> bool:
        return self.batched or self.source in TENSOR_SOURCES

    @property
    def names_modules(self) -> bool:
        return any(":" in name for name in (self.name, *(wrapper.name for wrapper in self.wrappers)))
