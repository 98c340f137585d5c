"""The configs of off-policy algorithms, which learn from a replay buffer."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from trouper.actions import Action, Choices, Ranges, describe_kind
from trouper.algorithms.configs.base import OptimizerConfig, Retunable, ShapesNetworks
from trouper.errors import JobError
from trouper.networks.settings import CriticSettings, HeadSettings, NetworkSettings
from trouper.settings import (
    Count,
    Fraction,
    FractionSchedule,
    NonNegative,
    Positive,
    PositiveOrAuto,
    Real,
    RealOrAuto,
    Schedule,
    Section,
    Switch,
    Whole,
    constant,
)


def _section_defaults(envs_per_shard: int) -> dict[str, dict[str, Any]]:
    return {
        "rollout": {"shards": 2, "envs_per_shard": envs_per_shard, "length": 64, "lag": 1},
        "network": {"hidden": (256, 256), "activation": "relu"},
        "normalize": {"values": False},
        "replay": {},
    }


class OffPolicyConfig(OptimizerConfig):
    """The config of an algorithm whose model is a `PolicyModel`, and whose `update` takes `Transitions`."""

    section_defaults = _section_defaults(envs_per_shard=2)
    online_by_default: ClassVar[bool] = True  # whether a job with a dataset also steps its env
    only_imitates: ClassVar[bool] = False  # so that it needs a dataset, and has no use for its own steps

    batch_size: Retunable[Annotated[Count, Field(le=2**20)]] = 256
    """The number of samples in an update. With pictures, DQN's default is 32."""
    updates_per_step: Annotated[Positive, Field(le=1000)] = 1.0
    """Gradient steps for each env step after the warm-up, however many envs there are."""
    warmup_steps: Whole = 500
    """Env steps before the first update; 0 by default with a dataset. Until that update reaches the actors, actions are
    uniformly random."""

    def fitted(self, action: Action) -> Self:
        if isinstance(action, Ranges):
            self._require_bounds(action)
        elif not isinstance(action, Choices):
            raise self._refusal("Box or Discrete", action)
        return self

    def head(self, action: Action) -> HeadSettings:
        return HeadSettings("categorical" if isinstance(action, Choices) else "squashed", action.size, from_replay=True)

    def defaults_for(self, network: NetworkSettings, pictures: bool) -> dict[str, Any]:
        if network.memory != "none":
            message = f"network.memory is for on-policy algorithms; for {self.name}, stack frames with env.wrappers"
            raise JobError(message, ("network", "memory"))
        return {"lr": constant(3e-4)} if pictures else {}

    def default_n_step(self, action: Action) -> int:
        return 3 if isinstance(action, Choices) else 1

    def exploration(self) -> tuple[Schedule, Schedule]:
        """After the warm-up: the share of random actions, and the deviation of the noise on the others."""
        return constant(0), constant(0)

    def epsilon_power(self, shard: int, shards: int) -> float:
        """An env shard raises the share of random actions to this power."""
        return 1.0

    def _refusal(self, needs: str, action: Action) -> JobError:
        others = {"discrete": "dqn, sac, ", "box": "sac, td3, "}.get(action.kind, "")
        return JobError(
            f"{self.name} needs {needs} actions, and this env's are {describe_kind(action)}; use {others}ppo or impala",
            ("algorithm",),
        )

    def _refuse_own_head(self, network: NetworkSettings) -> None:
        if network.head:
            message = f"the policy of {self.name} has no distribution for network.head to give; use network.body"
            raise JobError(message, ("network", "head"))

    def _require_bounds(self, action: Ranges) -> None:
        if not action.bounded.all():
            raise JobError(
                f"{self.name} squashes its actions into the env's bounds, but dimension {action.bounded.argmin()} "
                "of this action space has none; give the range to use, as in env.action_bounds: [-1, 1]",
                ("env",),
            )


class TargetConfig(OffPolicyConfig):
    """The keys of an algorithm that learns values towards a target network's."""

    tau: Retunable[Annotated[Fraction, Field(gt=0)]] = 0.005
    """How far a target network moves towards its original. For DQN with a `target_interval`, the default is 1, a
    copy."""
    target_interval: Retunable[Count] = 1
    """The number of updates between those moves. TD3's default is its `policy_delay`."""
    layer_norm: ShapesNetworks[bool] = False
    """Adds layer normalisation to the hidden layers of the critics, or of DQN's network."""


class CriticsConfig(TargetConfig):
    """The keys of an algorithm that has an ensemble of critics."""

    critics: ShapesNetworks[Annotated[Count, Field(le=64)]] = 2
    """The number of critics. Targets use the lowest value of them all."""
    critic_lr: Retunable[Schedule | None] = None
    """The critics' learning rate, if it is not `lr`."""


class SacConfig(CriticsConfig):
    implementation = "trouper.algorithms.sac:Sac"

    name: str = "sac"
    temperature: PositiveOrAuto = "auto"
    """The weight of the entropy. `auto` starts at 1 and is tuned to `target_entropy`; a number is fixed."""
    target_entropy: Retunable[RealOrAuto] = "auto"
    """The entropy to hold, in nats. `auto` is minus the number of dimensions for Box, and half the log of the number of
    actions for Discrete. Under a mask it shrinks with the log of the number that are legal."""

    def normalize_defaults(self) -> dict[str, Any]:
        """A fixed temperature is in the units of the env's rewards, which must then stay as they are."""
        return {"rewards": "auto"} if self.temperature == "auto" else {}

    def fitted(self, action: Action) -> Self:
        fitted = super().fitted(action)
        if isinstance(action, Choices):
            least, most, usual = 0.0, math.log(action.size), 0.5 * math.log(action.size)
            fitted = self.defaulting(batch_size=128, updates_per_step=0.25, tau=0.01, lr=constant(5e-4))
        else:
            least, most, usual = -math.inf, action.size * math.log(2), -float(action.size)
        entropy = usual if self.target_entropy == "auto" else self.target_entropy
        if entropy != usual and not least < entropy < most:
            raise JobError(
                f"algorithm.target_entropy is {entropy:g}, which no temperature can give; these actions have an "
                f"entropy between {least:g} and {most:.3g}",
                ("algorithm", "target_entropy"),
            )
        return fitted.model_copy(update={"target_entropy": entropy})


class Td3Config(CriticsConfig):
    implementation = "trouper.algorithms.td3:Td3"

    name: str = "td3"
    policy_delay: Retunable[Count] = 2
    """The number of the critics' updates for each of the policy's."""
    exploration_noise: Retunable[Schedule] = constant(0.1)
    """The deviation of the noise on the actors' actions, whose bounds are -1 and 1."""
    target_noise: Retunable[NonNegative] = 0.2
    """The deviation of the noise on the target policy's actions."""
    target_noise_clip: Retunable[NonNegative] = 0.5
    """That noise's limit."""

    def defaults_for(self, network: NetworkSettings, pictures: bool) -> dict[str, Any]:
        self._refuse_own_head(network)
        return super().defaults_for(network, pictures)

    def fitted(self, action: Action) -> Self:
        if not isinstance(action, Ranges):
            raise self._refusal("Box", action)
        self._require_bounds(action)
        return self.defaulting(target_interval=self.policy_delay)

    def head(self, action: Action) -> HeadSettings:
        return HeadSettings("deterministic", action.size, from_replay=True)

    def exploration(self) -> tuple[Schedule, Schedule]:
        return constant(0), self.exploration_noise


class SupportSettings(Section):
    """The returns that a distributional head can tell apart."""

    atoms: Annotated[Count, Field(ge=2, le=1024)] = 101
    """The number of evenly spaced returns."""
    low: Real | None = None
    """The least of them. By default it [follows the returns](replay.md#the-scale-of-the-rewards). Like `high`, it is in
    normalised units under `normalize.rewards`."""
    high: Real | None = None
    """The greatest. The run warns if over a quarter of the targets fall outside."""

    def first_atoms(self, gamma: float) -> tuple[float, ...]:
        """Until a reward has come, an end that follows the returns lies 1 beyond 0 or the other end."""
        low = min(0.0, self.high or 0) - 1 if self.low is None else self.low
        high = max(0.0, low) + 1 if self.high is None else self.high
        if low >= high or (gamma == 1 and None in (self.low, self.high)):
            span = f"would span {low:g} to {high:g}" if low >= high else "can't follow returns that aren't discounted"
            raise JobError(
                f"algorithm.distributional {span}; set its low and high to the least and the most that a discounted "
                "return can be",
                ("algorithm", "distributional"),
            )
        return tuple(np.linspace(low, high, self.atoms).tolist())


class DqnConfig(TargetConfig):
    implementation = "trouper.algorithms.dqn:Dqn"
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = _section_defaults(envs_per_shard=4)

    name: str = "dqn"
    lr: Schedule = Schedule(start=5e-4, end=5e-5, steps=100_000)  # At a steady rate, the greedy action keeps flipping.
    max_grad_norm: Positive | None = 10.0
    batch_size: Annotated[Count, Field(le=2**20)] = 128
    updates_per_step: Annotated[Positive, Field(le=1000)] = 0.25
    tau: Annotated[Fraction, Field(gt=0)] = 0.01
    layer_norm: bool = True
    double: bool = True
    """The online network picks the action that the target network values."""
    duelling: ShapesNetworks[bool] = True
    """Separate outputs for the state's value and the actions' advantages."""
    distributional: ShapesNetworks[Annotated[SupportSettings | None, Switch]] = None
    """`true`, or any of its keys, gives a C51 head."""
    epsilon: Retunable[FractionSchedule] = Schedule(start=1, end=0.05, steps=20_000)
    """The share of random actions."""
    epsilon_spread: NonNegative = 0.0
    """Env shard i of `rollout.shards` = N uses `epsilon` ^ (1 + `epsilon_spread` x i / (N - 1)). Ape-X has 7, with an
    `epsilon` of 0.4."""

    def defaults_for(self, network: NetworkSettings, pictures: bool) -> dict[str, Any]:
        super().defaults_for(network, pictures)
        self._refuse_own_head(network)
        if network.critic != CriticSettings():
            raise JobError(f"{self.name} has no separate critic; move its keys up to network", ("network", "critic"))
        if network.critic_only:
            raise JobError(
                f"{self.name} acts by its own values, so it has no separate critic to see {network.critic_only[0]!r}; "
                "use sac or ppo, or show it to the policy with network.critic_only=[]",
                ("network", "critic_only"),
            )
        return {"batch_size": 32} if pictures else {}

    def fitted(self, action: Action) -> Self:
        if not isinstance(action, Choices):
            raise self._refusal("Discrete", action)
        self.head(action)  # which checks the support
        return self.defaulting(tau=1.0) if self.target_interval > 1 else self

    def head(self, action: Action) -> HeadSettings:
        support = self.distributional
        return HeadSettings(
            "greedy",
            action.size,
            from_replay=True,
            duelling=self.duelling,
            support=support.first_atoms(self.gamma) if support else (),
            follows=(support.low is None, support.high is None) if support else (False, False),
            layer_norm=self.layer_norm,
        )

    def exploration(self) -> tuple[Schedule, Schedule]:
        return self.epsilon, constant(0)

    def warnings(self, metrics: Mapping[str, float]) -> dict[str, str]:
        if (outside := metrics.get("outside_support", 0)) <= 0.25:
            return {}
        return {
            "support": f"{outside:.0%} of the targets lie outside the distributional head's range, and are clipped; "
            "widen algorithm.distributional's low and high"
        }

    def epsilon_power(self, shard: int, shards: int) -> float:
        """Ape-X's ladder (Horgan et al., 2018, section 4.1)."""
        return 1 + self.epsilon_spread * shard / max(1, shards - 1)
