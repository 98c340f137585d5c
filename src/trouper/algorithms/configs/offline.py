"""The configs of the algorithms that copy a dataset's actions."""

from typing import Annotated, Self

from pydantic import Field

from trouper.actions import Action, Choices, Ranges
from trouper.algorithms.configs.base import Retunable
from trouper.algorithms.configs.off_policy import CriticsConfig, OffPolicyConfig
from trouper.networks.settings import HeadSettings
from trouper.settings import NonNegative, Positive, Real, Schedule


class ImitationConfig(OffPolicyConfig):
    """What BC and IQL share. Where SAC takes the action space, their policy is SAC's, so that it can go on from it."""

    section_defaults = OffPolicyConfig.section_defaults | {
        "rollout": {"shards": 1, "envs_per_shard": 4, "length": 25, "lag": 1}
    }
    online_by_default = False

    lr: Schedule = Schedule(start=1e-3, end=1e-4, steps=20_000)

    def default_n_step(self, action: Action) -> int:
        return 1

    def fitted(self, action: Action) -> Self:
        return self

    def head(self, action: Action) -> HeadSettings:
        if isinstance(action, Choices) or (isinstance(action, Ranges) and action.bounded.all()):
            return super().head(action)
        return HeadSettings("mixed", action.size, from_replay=True, sizes=action.sizes)


class BcConfig(ImitationConfig):
    implementation = "trouper.algorithms.bc:Bc"
    only_imitates = True

    name: str = "bc"


class IqlConfig(ImitationConfig, CriticsConfig):
    implementation = "trouper.algorithms.iql:Iql"

    name: str = "iql"
    expectile: Retunable[Annotated[Real, Field(gt=0, lt=1)]] = 0.7
    """The expectile of the critics' values that the state's value learns. Nearer 1, it leans further towards the
    dataset's best actions."""
    advantage_scale: Retunable[NonNegative] = 3.0
    """An action is copied with the weight exp(this x its advantage), so it depends on the rewards' scale. 0 gives
    BC."""
    max_weight: Retunable[Positive] = 100.0
    """That weight's limit."""
