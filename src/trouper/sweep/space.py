"""The values that a search or a population may give a key."""

import math
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from trouper.settings import Real, Section


class Dimension(Section):
    """A range, or else a list of values."""

    low: Real | None = None
    """The least value of a range."""
    high: Real | None = None
    """The greatest."""
    log: bool = False
    """Draws and nudges on a logarithmic scale."""
    integer: bool = False
    """Only whole numbers. A key that takes no others has this anyway."""
    values: Annotated[tuple[Any, ...], Field(max_length=1000)] = ()
    """The values to choose from, in place of a range. A bare list is short for this."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Dimension) else {"values": value}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.values and self.model_fields_set == {"values"}:
            return self
        if self.values or self.low is None or self.high is None:
            raise ValueError("needs a list of values, or a range such as {low: 1e-5, high: 1e-2, log: true}")
        if not (0 if self.log else -math.inf) < self.low < self.high:
            raise ValueError("needs low below high, and with log, above 0")
        if self.integer and (self.low % 1 or self.high % 1):
            raise ValueError("needs whole numbers for low and high")
        return self

    @property
    def ends(self) -> tuple[float, float]:
        assert self.low is not None
        assert self.high is not None
        return self.low, self.high

    def holds(self, value: Any) -> bool:
        if self.values:
            return value in self.values
        return type(value) in (int, float) and self.ends[0] <= value <= self.ends[1]

    def draw(self, generator: np.random.Generator) -> Any:
        if self.values:
            return self.values[generator.integers(len(self.values))]
        low, high = self.ends
        return self.nearest(np.exp(generator.uniform(*np.log(self.ends))) if self.log else generator.uniform(low, high))

    def nudged(self, value: Any, factor: float) -> Any:
        """Up for a factor above 1, and otherwise down. A list's value moves to its neighbour."""
        step = 1 if factor > 1 else -1
        if self.values:
            return self.values[min(max(self.values.index(value) + step, 0), len(self.values) - 1)]
        low, high = self.ends
        # On a linear scale it moves by a share of the range: a factor would leave 0 stuck, and throw 0.99 out.
        moved = value * factor if self.log else value + math.log(factor) * (high - low) / 2
        return self.nearest(value + step if self.integer and round(moved) == value else moved)

    def nearest(self, value: float) -> float:
        """With few enough digits to read."""
        low, high = self.ends
        digits = 3 - math.floor(math.log10(value if self.log else high - low))
        inside = min(max(round(float(value), digits), low), high)
        return round(inside) if self.integer else inside
