"""The job's `env` section."""

import sys
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trouper.settings import AnyCase, Section


def _importable_name(factory: Any) -> Any:
    """Lets Python callers pass the class or function itself."""
    if not callable(factory):
        return factory
    module, name = getattr(factory, "__module__", ""), getattr(factory, "__name__", "")
    if getattr(sys.modules.get(module), name, None) is not factory:
        raise ValueError("must be a class or function at the top level of a module; put its arguments in kwargs")
    return f"{module}:{name}"


class EnvSettings(Section):
    id: Annotated[str, Field(min_length=1)] | None = None
    factory: Annotated[str | None, BeforeValidator(_importable_name)] = None
    source: Annotated[Literal["gymnasium"], AnyCase] = "gymnasium"
    kwargs: Annotated[dict[str, Any], BeforeValidator(lambda given: {} if given is None else given)] = Field({})
    batched: bool = False
    native: bool = True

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
