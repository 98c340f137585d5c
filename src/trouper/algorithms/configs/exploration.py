"""The job's `exploration` section, which any algorithm that steps its env can take."""

from typing import Annotated

from pydantic import Field

from trouper.algorithms.configs.base import Decay
from trouper.networks.settings import Hidden
from trouper.settings import Count, Positive, Schedule, Section, Switch, constant


class RndSettings(Section):
    weight: Schedule = constant(1)
    """The weight of the bonus. At 1, staying among observations that are one deviation more novel than the rest is
    worth a return of 1."""
    hidden: Hidden = (128, 128)
    """The sizes of the hidden layers, in the random network and in its predictor."""
    lr: Positive = 1e-3
    """The predictor's learning rate."""
    updates: Annotated[Count, Field(le=1000)] = 4
    """The number of the predictor's gradient steps in a round."""


class ExplorationSettings(Section):
    rnd: Annotated[RndSettings | None, Switch] = None
    """`true`, or any of its keys, adds [a bonus for novel observations](exploration.md#a-bonus-for-novelty)."""
    noise_correlation: Decay = 0.0
    """The [correlation](exploration.md#correlated-noise) between the noise on one step's Box action and the next's."""
