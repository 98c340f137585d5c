"""The building blocks of job sections: a strict base class, and values as people write them."""

import math
import numbers
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_COUNT = re.compile(r"([-+]?\d[\d_]{0,30}(?:\.\d{0,30})?(?:e[-+]?\d{1,2})?) ?([kmb]?)", re.IGNORECASE)


class Section(BaseModel):
    """One part of a job. Unknown keys are errors, and a heading with nothing under it means the defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return cls._long_form({} if value is None else value)

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        """Spells out a section that was given in short, as in `env: CartPole-v1`."""
        return value

    def defaulting(self, **defaults: Any) -> Self:
        """A copy with these values, which are of the right type, for the keys that the user left out."""
        given = self.model_fields_set
        copy = self.model_copy(update={key: value for key, value in defaults.items() if key not in given})
        copy.model_fields_set.intersection_update(given)
        return copy


class NamedSection(Section):
    """A `name` of some code, and its `kwargs`."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        """Also takes a bare name, {NAME: kwargs}, and `factory` for `name`, as the env itself does."""
        if not isinstance(value, dict):
            return value if isinstance(value, cls) else {"name": value}
        if len(value) == 1 and not value.keys() & {"name", "factory", "kwargs"}:
            return dict(zip(("name", "kwargs"), *value.items(), strict=True))
        return {"name" if key == "factory" and "name" not in value else key: inner for key, inner in value.items()}


def _whole(value: Any) -> int:
    number = value
    if isinstance(value, str) and (match := _COUNT.fullmatch(value.strip())):
        number = Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2].lower()]
    if (
        isinstance(number, numbers.Real | Decimal)
        and not isinstance(number, bool)
        and -math.inf < number < math.inf  # type: ignore[operator]
        and number == math.floor(number)
    ):
        return int(math.floor(number))  # noqa: RUF046 (NumPy integers floor to themselves)
    raise ValueError("must be a whole number, such as 64, 1_000_000, 1e6 or 1M")


def _real(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("must be a finite number, such as 0.99 or 3e-4")
    return number


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _count_or_auto(least: int, most: int) -> Callable[[Any], int | str]:
    def parse(value: Any) -> int | str:
        if _lower(value) == "auto":
            return "auto"
        try:
            if least <= (count := _whole(value)) <= most:
                return count
        except ValueError:
            pass
        raise ValueError(f"must be auto, or a whole number from {least} to {most}")

    return parse


def _real_or_auto(above: float, wording: str, most: float = math.inf) -> Callable[[Any], float | str]:
    def parse(value: Any) -> float | str:
        if _lower(value) == "auto":
            return "auto"
        with suppress(ValueError):
            if above < (number := _real(value)) <= most:
                return number
        raise ValueError(f"must be auto, or {wording}")

    return parse


def _bool_or_auto(value: Any) -> bool | str:
    if isinstance(value, bool) or (value := _lower(value)) == "auto":
        return cast(bool | str, value)
    raise ValueError("must be auto, true or false")


def as_list(given: Any) -> Any:
    """Lets one item stand for a list of one, and nothing for a list of none."""
    return given if isinstance(given, list | tuple) else () if given is None else (given,)


def can_be_imported(name: str) -> bool:
    """Whether it reads as `module:name`, as the placeholder of an object does too."""
    return all(name.partition(":"))


def _switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


Whole = Annotated[int, BeforeValidator(_whole), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, lt=2**63)]
Real = Annotated[float, BeforeValidator(_real)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
AnyCase = BeforeValidator(_lower)
CountOrAuto = Annotated[int | Literal["auto"], PlainValidator(_count_or_auto(1, 4096))]
WholeOrAuto = Annotated[int | Literal["auto"], PlainValidator(_count_or_auto(0, 4096))]
RealOrAuto = Annotated[float | Literal["auto"], PlainValidator(_real_or_auto(-math.inf, "a number"))]
PositiveOrAuto = Annotated[float | Literal["auto"], PlainValidator(_real_or_auto(0, "a number above 0"))]
ShareOrAuto = Annotated[float | Literal["auto"], PlainValidator(_real_or_auto(9.9e-4, "from 0.001 to 1", 1))]
BoolOrAuto = Annotated[bool | Literal["auto"], PlainValidator(_bool_or_auto)]
Kwargs = Annotated[dict[str, Any], BeforeValidator(lambda given: {} if given is None else given)]
Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: [str(n) if type(n) is int else n for n in as_list(given)])
]
Switch = BeforeValidator(_switch)  # for a section that `true` turns on with its defaults, and `false` turns off


class Schedule(Section):
    """A number that goes from `start` to `end` as the run's env steps pass. A bare number is constant."""

    start: NonNegative
    end: NonNegative
    shape: Annotated[Literal["linear", "cosine"], AnyCase] = "linear"
    steps: Count | None = None  # the job's `steps` unless given

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Schedule) else {"start": value, "end": value}

    @model_serializer(mode="wrap")
    def _short_form(self, long_form: SerializerFunctionWrapHandler) -> Any:
        return self.start if self.constant else long_form(self)

    @property
    def constant(self) -> bool:
        return self.start == self.end

    @property
    def is_ever_nonzero(self) -> bool:
        return bool(self.start or self.end)

    def at(self, env_steps: int, total_steps: int) -> float:
        done = min(1.0, env_steps / (self.steps or total_steps))
        if self.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.start + (self.end - self.start) * done


def constant(value: float) -> Schedule:
    return Schedule(start=value, end=value)


def _at_most_one(schedule: Schedule) -> Schedule:
    if max(schedule.start, schedule.end) > 1:
        raise ValueError("must be from 0 to 1")
    return schedule


FractionSchedule = Annotated[Schedule, AfterValidator(_at_most_one)]
