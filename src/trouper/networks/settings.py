"""The job's `network` and `normalize` sections."""

from typing import Annotated, Literal

from pydantic import Field

from trouper.settings import AnyCase, Count, Real, Section

VARIANCE_FLOOR = 1e-8
OBSERVATION_CLIP = 10.0  # in standard deviations
ILLEGAL_LOGIT = -1e30  # finite, so that a probability of 0 times its logarithm is 0


class NetworkSettings(Section):
    hidden: Annotated[tuple[Annotated[Count, Field(le=16384)], ...], Field(max_length=32)] = (64, 64)
    activation: Annotated[Literal["tanh", "relu", "elu"], AnyCase] = "tanh"
    memory: Annotated[Literal["none"], AnyCase] = "none"
    log_std: Annotated[Real, Field(ge=-20, le=5)] = 0.0


class NormalizeSettings(Section):
    observations: bool = True
    values: bool = True
    rewards: bool = False
