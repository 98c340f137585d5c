"""The config of DQN and its extensions."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from trouper.actions import Action
from trouper.algorithms.configs.base import Retunable, ShapesNetworks
from trouper.algorithms.configs.off_policy import TargetConfig, replay_defaults
from trouper.errors import JobError
from trouper.networks.settings import HeadSettings, InitSettings, NetworkSettings
from trouper.settings import (
    Count,
    Fraction,
    FractionSchedule,
    NonNegative,
    Positive,
    Real,
    Schedule,
    Section,
    Switch,
    constant,
)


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
    use = "Discrete actions from few env steps. Rainbow, Ape-X, R2D2 and QDagger are settings of it"
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = replay_defaults(envs_per_shard=4)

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
    quantiles: ShapesNetworks[Annotated[Count, Field(ge=2, le=1024)] | None] = None
    """A number gives a head of so many quantiles, as in QR-DQN. Unlike C51's, it needs no range."""
    noisy: ShapesNetworks[bool] = False
    """Explores by learned noise on the weights, as in NoisyNet. `epsilon` is then 0 by default."""
    epsilon: Retunable[FractionSchedule] = Schedule(start=1, end=0.05, steps=20_000)
    """The share of random actions."""
    epsilon_spread: NonNegative = 0.0
    """Env shard i of `rollout.shards` = N uses `epsilon` ^ (1 + `epsilon_spread` x i / (N - 1)). Ape-X has 7, with an
    `epsilon` of 0.4."""
    teacher: InitSettings | None = None
    """A run whose policy to [learn from at first](offline.md#learning-from-a-teacher), as in QDagger."""
    teacher_weight: Retunable[Schedule] = Schedule(start=1, end=0, steps=100_000)
    """The weight of the KL from the teacher's policy to this one's."""
    teacher_temperature: Retunable[Positive] = 1.0
    """Action values are divided by this before the softmax that makes them policies for that KL."""

    @model_validator(mode="after")
    def _one_kind_of_distribution(self) -> Self:
        if self.distributional and self.quantiles:
            raise ValueError("distributional and quantiles are two kinds of head; choose one")
        return self

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        self._require_one_q_network(network)
        if self.noisy and not network.actor_body.is_plain_mlp:
            raise JobError("algorithm.noisy needs network.body: mlp", ("algorithm", "noisy"))
        defaults: dict[str, Any] = {"batch_size": 32} if picture_size else {}
        return defaults | self._defaults_for_memory(network)

    def fitted(self, action: Action) -> Self:
        self._require_discrete(action)
        self.head(action)  # which checks the support
        fitted = self.defaulting(epsilon=constant(0)) if self.noisy else self
        return fitted.defaulting(tau=1.0) if self.target_interval > 1 else fitted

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
            quantiles=self.quantiles or 0,
            noisy=self.noisy,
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
