"""The settings of the algorithms that copy a dataset's actions."""

from typing import Annotated, Literal, Self

from pydantic import Field

from trouper.actions import Action, Choices, Ranges
from trouper.algorithms.settings.off_policy import BootstrapSettings, OffPolicySettings
from trouper.networks.settings import HeadSettings
from trouper.settings import Count, NonNegative, Positive, Real, Schedule


class ImitationSettings(OffPolicySettings):
    """What BC and IQL share. Where SAC takes the action space, their policy is SAC's, so that it can go on from it."""

    section_defaults = OffPolicySettings.section_defaults | {
        "rollout": {"shards": 1, "envs_per_shard": 4, "length": 25, "lag": 1}
    }

    lr: Schedule = Schedule(start=1e-3, end=1e-4, steps=20_000)

    def default_n_step(self, action: Action) -> int:
        return 1

    def fitted(self, action: Action) -> Self:
        return self

    def head(self, action: Action) -> HeadSettings:
        if isinstance(action, Choices):
            return HeadSettings("categorical", action.size, from_replay=True)
        if isinstance(action, Ranges) and action.bounded.all():
            return HeadSettings("squashed", action.size, from_replay=True)
        return HeadSettings("mixed", action.size, from_replay=True, sizes=action.sizes)


class BcSettings(ImitationSettings):
    implementation = "trouper.algorithms.bc:Bc"

    name: Literal["bc"] = "bc"


class IqlSettings(ImitationSettings, BootstrapSettings):
    implementation = "trouper.algorithms.iql:Iql"

    name: Literal["iql"] = "iql"
    critics: Annotated[Count, Field(le=64)] = 2
    """Targets use the lowest value of them all."""
    expectile: Annotated[Real, Field(gt=0, lt=1)] = 0.7
    """Of the critics' values, that the state's value learns. Nearer 1, it leans further towards the dataset's best
    actions."""
    advantage_scale: NonNegative = 3.0
    """An action is copied with the weight exp(this x its advantage), so it depends on the rewards' scale. 0 gives
    BC."""
    max_weight: Positive = 100.0
    """That weight's limit."""
