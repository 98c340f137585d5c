"""The job's `env` section."""

import sys
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from trouper.settings import AnyCase, Section
from trouper.spaces import UNBOUNDED


def _importable_name(factory: Any) -> Any:
    """Lets Python callers pass the class or function itself."""
    if not callable(factory):
        return factory
    module, name = getattr(factory, "__module__", ""), getattr(factory, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is not factory:
        raise ValueError("must be a class or function at the top level of a module; put its arguments in kwargs")
    return f"{module}:{name}"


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


class EnvSettings(Section):
    id: Annotated[str, Field(min_length=1)] | None = None
    factory: Annotated[str | None, BeforeValidator(_importable_name)] = None
    source: Annotated[Literal["gymnasium"], AnyCase] = "gymnasium"
    kwargs: Annotated[dict[str, Any], BeforeValidator(lambda given: {} if given is None else given)] = Field({})
    batched: bool = False
    native: bool = True
    action_bounds: Annotated[tuple[Any, Any] | None, BeforeValidator(_low_and_high)] = None

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"id": value.strip()} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        if (self.id is None) == (self.factory is None):
            raise ValueError("needs either an id, such as CartPole-v1, or a factory, such as my_envs:make")
        if self.factory is not None and not all(self.factory.partition(":")):
            raise ValueError("its factory must be written module:name, such as my_envs:make")
        if self.batched and self.id:
            raise ValueError("batched applies to a factory; an id's vector form is found by itself")
        return self

    @property
    def name(self) -> str:
        return self.id or self.factory or ""

    @property
    def module(self) -> str:
        """The module to import first, or "" for an id that needs none."""
        return self.name.partition(":")[0] if ":" in self.name else ""
