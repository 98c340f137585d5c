"""The settings of the algorithms that learn from each round's own trajectories."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trouper.algorithms.settings.base import BaseSettings
from trouper.networks.settings import HeadSettings
from trouper.settings import Count, Fraction, NonNegative, Positive, Schedule, constant
from trouper.spaces import Choices, Ranges


class ActorCriticSettings(BaseSettings):
    """What PPO and IMPALA share."""

    entropy_weight: Schedule
    value_weight: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5
    minibatches: Count

    def fitted(self, action: Choices | Ranges) -> Self:
        return self.defaulting(**self.defaults_for_box_actions()) if isinstance(action, Ranges) else self

    def head(self, action: Choices | Ranges) -> HeadSettings:
        return HeadSettings("categorical" if isinstance(action, Choices) else "gaussian", action.size)

    def defaults_for_box_actions(self) -> dict[str, Any]:
        """The defaults that differ for continuous actions."""
        return {"entropy_weight": constant(0.0)}

    def most_minibatches(self, envs: int, length: int) -> tuple[int, str]:
        """How many parts a round can be split into, and what they are made of."""
        return envs * length, "steps"


class PpoSettings(ActorCriticSettings):
    implementation = "trouper.algorithms.ppo:Ppo"
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = {"rollout": {"envs_per_shard": 8, "length": 64, "lag": 0}}

    name: Literal["ppo"] = "ppo"
    lr: Schedule = constant(1e-3)
    entropy_weight: Schedule = constant(0.003)
    minibatches: Count = 4
    epochs: Annotated[Count, Field(le=1000)] = 4
    gae_lambda: Fraction = 0.95
    clip: Schedule = constant(0.2)
    value_clip: Positive | None = None
    normalize_advantages: bool = True
    target_kl: Positive | None = None
    adaptive_kl: Positive | None = None

    @model_validator(mode="after")
    def _one_rule_for_the_rate(self) -> Self:
        if self.adaptive_kl and not self.lr.constant:
            raise ValueError("adaptive_kl steers the learning rate, so lr must be one number, not a schedule")
        return self

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "epochs": 10, "lr": constant(5e-4)}


class ImpalaSettings(ActorCriticSettings):
    implementation = "trouper.algorithms.impala:Impala"
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = {"rollout": {"envs_per_shard": 8, "length": 64, "lag": 1}}

    name: Literal["impala"] = "impala"
    lr: Schedule = constant(5e-4)  # cautious, because nothing limits a step as PPO's clip does
    entropy_weight: Schedule = constant(0.001)
    minibatches: Count = 4
    vtrace_lambda: Fraction = 1.0
    rho_clip: Positive = 1.0
    c_clip: Positive = 1.0

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "lr": constant(1e-3)}

    def most_minibatches(self, envs: int, length: int) -> tuple[int, str]:
        return envs, "envs"
