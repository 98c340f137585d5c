"""The job's `network` and `normalize` sections."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from trouper.settings import AnyCase, Count, Real, Section

VARIANCE_FLOOR = 1e-8
OBSERVATION_CLIP = 10.0  # in standard deviations
LAYER_NORM_FLOOR = 1e-5
LOG_STD_RANGE = (-20.0, 2.0)  # of a squashed Gaussian
ILLEGAL_LOGIT = -1e30  # finite, so that a probability of 0 times its logarithm is 0


class NetworkSettings(Section):
    hidden: Annotated[tuple[Annotated[Count, Field(le=16384)], ...], Field(max_length=32)] = (64, 64)
    activation: Annotated[Literal["tanh", "relu", "elu"], AnyCase] = "tanh"
    memory: Annotated[Literal["none"], AnyCase] = "none"
    log_std: Annotated[Real, Field(ge=-20, le=5)] = 0.0


@dataclass(frozen=True)
class HeadSettings:
    """What the algorithm makes of the policy network. `networks/heads.py` describes each kind."""

    kind: Literal["categorical", "greedy", "gaussian", "squashed", "deterministic"]
    actions: int  # choices, or dimensions
    duelling: bool = False
    support: tuple[float, ...] = ()  # the returns that a distributional head gives logits for
    layer_norm: bool = False

    @property
    def width(self) -> int:
        """The number of the network's outputs."""
        return (
            2 * self.actions if self.kind == "squashed" else (self.actions + self.duelling) * (len(self.support) or 1)
        )


class NormalizeSettings(Section):
    observations: bool = True
    values: bool = True
    rewards: bool = False
