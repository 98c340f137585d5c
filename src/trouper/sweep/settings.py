"""The sweep file's schema."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trouper.settings import AnyCase, Count, Fraction, Real, Section, Whole, as_list
from trouper.sweep.space import Dimension


def _dotted(given: Any) -> Any:
    """`algorithm: {lr: [...]}` is `algorithm.lr: [...]`."""
    if not isinstance(given, dict):
        return {} if given is None else given
    flat: dict[str, Any] = {}
    for name, value in given.items():
        nested = isinstance(value, dict) and value and not value.keys() & {"low", "high", "values"}
        flat |= {f"{name}.{key}": inner for key, inner in _dotted(value).items()} if nested else {name: value}
    return flat


Space = Annotated[dict[str, Dimension], BeforeValidator(_dotted), Field(min_length=1)]


class SearchSettings(Section):
    space: Space
    """The job's keys to vary, each with a range or a list."""
    trials: Annotated[Count, Field(le=10_000)] = 20
    """The number of candidates to try, each with every seed."""
    pruning: bool = True
    """Stops a candidate that falls below the median of the finished ones."""


class PopulationSettings(Section):
    space: Space
    """The algorithm's keys to vary, each with a range or a list."""
    size: Annotated[Count, Field(ge=2, le=1000)] = 4
    """The number of members."""
    every_steps: Count | None = None
    """A generation's length; a tenth of the job's `steps` by default."""
    laggards: Annotated[Fraction, Field(gt=0, le=0.5)] = 0.25
    """The share that is replaced after each generation, and the share that leads."""
    factor: Annotated[Real, Field(gt=1, le=100)] = 1.25
    """A laggard takes a leader's values, times or over this."""
    redraw: Fraction = 0.25
    """The chance that a value is drawn anew instead."""
    start: Annotated[Literal["random", "job"], AnyCase] = "random"
    """The first member has the job's own values. With `job`, so have the others."""


class SweepSettings(Section):
    job: Any
    """A job's keys, a job file beside the sweep's, or a recipe."""
    seeds: Annotated[tuple[Whole, ...], BeforeValidator(as_list)] = ()
    """The seeds that each setting is trained with; the job's own seed by default."""
    grid: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(_dotted)] = Field({})
    """The job's keys, each with a list. Every combination is trained, with a search or a population of its own."""
    search: SearchSettings | None = None
    """[Optuna's search](sweeps.md#a-search)."""
    population: PopulationSettings | None = None
    """[Population-based training](sweeps.md#a-population)."""
    metric: str | None = None
    """The [metric](runs.md#metrics) whose last value is a run's score. By default `episode_return`, or without training
    episodes, `eval_return`."""
    goal: Annotated[Literal["max", "min"], AnyCase] = "max"
    """Whether a higher or a lower score is better."""

    @property
    def space(self) -> dict[str, Dimension]:
        method = self.search or self.population
        return method.space if method else {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.search and self.population:
            raise ValueError("has a search or a population, and not both; remove one")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("lists a seed twice, which would only repeat its runs; remove one")
        if empty := next((key for key, values in self.grid.items() if not values), None):
            raise ValueError(f"has no values for grid.{empty}; list some, or remove it")
        if twice := self.grid.keys() & self.space.keys():
            raise ValueError(f"has {min(twice)} in both its grid and its space; keep one")
        if "seed" in self.space or ("seed" in self.grid and (self.seeds or self.space)):
            raise ValueError("takes its seeds as `seeds: [1, 2]`; move them there")
        return self
