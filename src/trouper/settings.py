"""The building blocks of job sections: a strict base class, and values as people write them."""

import math
import numbers
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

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


Whole = Annotated[int, BeforeValidator(_whole), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, lt=2**63)]
Real = Annotated[float, BeforeValidator(_real)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
AnyCase = BeforeValidator(_lower)
CountOrAuto = Annotated[int | Literal["auto"], PlainValidator(_count_or_auto(1, 4096))]
WholeOrAuto = Annotated[int | Literal["auto"], PlainValidator(_count_or_auto(0, 4096))]
