"""The configs of the algorithms that learn from a dataset or from a teacher."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from trouper.actions import Action, Choices, Ranges
from trouper.algorithms.configs.actor_critics import EntropyConfig, Td3Config
from trouper.algorithms.configs.base import Retunable
from trouper.algorithms.configs.off_policy import CriticsConfig, OffPolicyConfig
from trouper.errors import JobError
from trouper.networks.settings import DECISION_TRANSFORMER, HeadSettings, InitSettings, NetworkSettings
from trouper.replay.settings import ReplaySettings
from trouper.settings import Count, NonNegative, Positive, Real, RealOrAuto, Schedule

_SECTIONS = OffPolicyConfig.section_defaults | {"rollout": {"shards": 1, "envs_per_shard": 4, "length": 25, "lag": 1}}


class ImitationConfig(OffPolicyConfig):
    """The keys of an algorithm that copies actions. Where SAC takes the action space, its policy is SAC's."""

    section_defaults = _SECTIONS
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
    use = "Copying a dataset of an expert's"
    only_imitates = True

    name: str = "bc"


class IqlConfig(ImitationConfig, CriticsConfig):
    implementation = "trouper.algorithms.iql:Iql"
    use = "The first choice for a dataset of mixed quality, also before learning online"

    name: str = "iql"
    layer_norm: bool = True  # Without it, values rise without limit beyond the dataset's observations.
    expectile: Retunable[Annotated[Real, Field(gt=0, lt=1)]] = 0.7
    """The expectile of the critics' values that the state's value learns. Nearer 1, it leans further towards the
    dataset's best actions."""
    advantage_scale: Retunable[NonNegative] = 3.0
    """An action is copied with the weight exp(this x its advantage), so it depends on the rewards' scale. 0 gives
    BC."""
    max_weight: Retunable[Positive] = 10.0
    """That weight's limit. A deterministic expert's actions have no advantage, so at the paper's 100, a few lucky
    random ones outweigh them."""

    def default_n_step(self, action: Action) -> int:
        return 5


class CqlConfig(EntropyConfig, CriticsConfig):
    implementation = "trouper.algorithms.cql:Cql"
    use = "A dataset that covers many actions, such as a replay buffer's"
    section_defaults = _SECTIONS
    online_by_default = False

    name: str = "cql"
    layer_norm: bool = True
    penalty_weight: Retunable[NonNegative] = 1.0
    """The weight of the penalty on the values of actions that the dataset didn't take. It depends on the rewards'
    scale. More keeps the policy nearer to the dataset's."""
    action_samples: Retunable[Annotated[Count, Field(le=256)]] = 4
    """That penalty draws this many Box actions uniformly, and as many from the policy at each of the two
    observations."""

    def default_n_step(self, action: Action) -> int:
        return 1


class Td3BcConfig(Td3Config):
    implementation = "trouper.algorithms.td3_bc:Td3Bc"
    use = "A dataset of Box actions, at little cost"
    section_defaults = _SECTIONS
    online_by_default = False

    name: str = "td3_bc"
    layer_norm: bool = True
    q_weight: Retunable[NonNegative] = 2.5
    """The weight of the critic's value, over its mean size, beside the squared error to the dataset's action. It is the
    paper's alpha, and 0 gives BC."""


class DtConfig(ImitationConfig):
    implementation = "trouper.algorithms.dt:Dt"
    use = "A dataset with sparse or late rewards, since it learns no values"
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = _SECTIONS | {
        "network": {"hidden": (128,), "activation": "relu", "memory": DECISION_TRANSFORMER},
    }
    only_imitates = True

    name: str = "dt"
    max_grad_norm: Positive | None = 1.0
    target_return: Retunable[RealOrAuto] = "auto"
    """The return that the policy is asked for at each episode's start, within the dataset's range. `auto` is the
    highest of the episodes whose start it has sampled."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        if not network.own("memory"):
            message = f"{self.name} has a recurrent core of its own; remove network.memory"
            raise JobError(message, ("network", "memory"))
        return super().defaults_for(network, picture_size) | {"updates_per_step": 1.0}

    def fitted_sequences(self, replay: ReplaySettings, network: NetworkSettings) -> ReplaySettings:
        context, heads = (network.memory_kwargs.get(key, usual) for key, usual in (("context", 20), ("heads", 4)))
        if not all(type(own) is int and own > 0 for own in (context, heads)) or network.memory_size % heads:
            message = "network.memory_kwargs needs whole numbers, and its heads must divide network.memory_size"
            raise JobError(message, ("network", "memory_kwargs"))
        if replay.n_step > 1 or (replay.sequence_length or context) < context:
            message = f"{self.name} needs replay.n_step: 1, and a sequence_length of at least its context, {context}"
            raise JobError(message, ("replay",))
        return replay.with_sequences(context, burn_in=0)


class DistillConfig(ImitationConfig):
    implementation = "trouper.algorithms.distill:Distill"
    use = "Copying a trained policy into a smaller one, or into one that sees less"
    section_defaults = OffPolicyConfig.section_defaults
    online_by_default = True

    name: str = "distill"
    updates_per_step: Annotated[Positive, Field(le=1000)] = 0.25
    teacher: InitSettings | None = None
    """The run whose policy to [copy](offline.md#learning-from-a-teacher). It is required."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        if not self.teacher:
            message = f"{self.name} copies a trained policy; name its run, as in algorithm.teacher=runs/teacher"
            raise JobError(message, ("algorithm",))
        return super().defaults_for(network, picture_size)
