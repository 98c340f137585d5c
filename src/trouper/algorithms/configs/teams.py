"""The configs of the off-policy algorithms that train several agents together."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from trouper.actions import Action, Choices, Ranges
from trouper.algorithms.configs.base import Retunable, ShapesNetworks
from trouper.algorithms.configs.off_policy import TargetConfig, replay_defaults
from trouper.errors import JobError
from trouper.networks.settings import HeadSettings, NetworkSettings
from trouper.settings import Count, Fraction, FractionSchedule, NonNegative, Positive, Schedule, constant


class TeamConfig(TargetConfig):
    """The config of an algorithm whose model is a `TeamModel`, and whose `update` takes `JointTransitions`."""

    section_defaults: ClassVar[dict[str, dict[str, Any]]] = replay_defaults(envs_per_shard=4) | {
        "network": {"hidden": (128, 128), "activation": "relu"}
    }

    max_grad_norm: Positive | None = 10.0
    batch_size: Annotated[Count, Field(le=2**20)] = 128
    updates_per_step: Annotated[Positive, Field(le=1000)] = 0.25
    tau: Annotated[Fraction, Field(gt=0)] = 0.01
    layer_norm: bool = True

    def default_n_step(self, action: Action) -> int:
        """A longer return would charge an agent for the random actions of all the others."""
        return 1

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        if network.central_critic:
            message = f"{self.name} sees the whole team already; remove network.central_critic"
            raise JobError(message, ("network", "central_critic"))
        return super().defaults_for(network, picture_size)


class VdnConfig(TeamConfig):
    implementation = "trouper.algorithms.vdn:Vdn"
    use = "A team with Discrete actions, whose agents' contributions add up"

    name: str = "vdn"
    lr: Schedule = constant(5e-4)
    epsilon: Retunable[FractionSchedule] = Schedule(start=1, end=0.05, steps=50_000)
    """The share of random actions, for each agent."""
    duelling: ShapesNetworks[bool] = False
    """Each agent's network has separate outputs for a value and the actions' advantages."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        self._refuse_own_head(network)
        return super().defaults_for(network, picture_size)

    def fitted(self, action: Action) -> Self:
        if isinstance(action, Ranges):
            raise JobError(f"{self.name} needs Discrete actions, and an agent's are Box; use maddpg", ("algorithm",))
        self._require_discrete(action)
        return self

    def head(self, action: Action) -> HeadSettings:
        return HeadSettings("greedy", action.size, from_replay=True, duelling=self.duelling, layer_norm=self.layer_norm)

    def exploration(self) -> tuple[Schedule, Schedule]:
        return self.epsilon, constant(0)


class QmixConfig(VdnConfig):
    implementation = "trouper.algorithms.qmix:Qmix"
    use = "A team with Discrete actions and one goal, from few env steps"

    name: str = "qmix"
    mixing_size: ShapesNetworks[Annotated[Count, Field(le=4096)]] = 32
    """The width of the mixing network's hidden layer."""
    hypernetwork_size: ShapesNetworks[Annotated[Count, Field(le=4096)]] = 64
    """The width of the hidden layers of the networks that give its weights."""


class MaddpgConfig(TeamConfig):
    implementation = "trouper.algorithms.maddpg:Maddpg"
    use = "Several agents with Box actions, or with rewards of their own, from few env steps"

    name: str = "maddpg"
    critics: ShapesNetworks[Annotated[Count, Field(le=64)]] = 1
    """The number of critics for each agent. Targets use the lowest of their values, so 2 is as in MATD3."""
    critic_lr: Retunable[Schedule | None] = None
    """The critics' learning rate, if it is not `lr`."""
    output_penalty: Retunable[NonNegative] = 1e-3
    """The weight of the mean square of the policy's outputs, before the softmax or the tanh. It keeps them from
    saturating."""
    epsilon: Retunable[FractionSchedule] = Schedule(start=1, end=0.05, steps=20_000)
    """The share of random actions, for each agent."""
    exploration_noise: Retunable[Schedule] = constant(0.1)
    """The deviation of the noise on the actors' Box actions, whose bounds are -1 and 1."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        self._refuse_own_head(network)
        return super().defaults_for(network, picture_size)

    def head(self, action: Action) -> HeadSettings:
        kind: Any = "categorical" if isinstance(action, Choices) else "deterministic"
        return HeadSettings(kind, action.size, from_replay=True)

    def exploration(self) -> tuple[Schedule, Schedule]:
        return self.epsilon, self.exploration_noise
