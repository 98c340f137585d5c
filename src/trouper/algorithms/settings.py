"""The job's `algorithm` section. It stands apart from the algorithms so that reading a job needs no torch."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from trouper.settings import AnyCase, Count, Fraction, NonNegative, Positive, Section


class Schedule(Section):
    """A number that goes from `start` to `end` as the run's env steps pass. A bare number is constant."""

    start: NonNegative
    end: NonNegative
    shape: Annotated[Literal["linear", "cosine"], AnyCase] = "linear"
    steps: Count | None = None  # the job's `steps` unless given

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Schedule) else {"start": value, "end": value}

    @model_serializer(mode="wrap")
    def _short_form(self, long_form: SerializerFunctionWrapHandler) -> Any:
        return self.start if self.constant else long_form(self)

    @property
    def constant(self) -> bool:
        return self.start == self.end

    def at(self, env_steps: int, total_steps: int) -> float:
        done = min(1.0, env_steps / (self.steps or total_steps))
        if self.shape == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return self.start + (self.end - self.start) * done


def _constant(value: float) -> Schedule:
    return Schedule(start=value, end=value)


class ActorCriticSettings(Section):
    """What PPO and IMPALA share."""

    implementation: ClassVar[str]
    rollout_defaults: ClassVar[dict[str, int]]

    name: str
    lr: Schedule
    gamma: Fraction = 0.99
    entropy_weight: Schedule
    value_weight: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5
    minibatches: Count

    def defaults_for_box_actions(self) -> dict[str, Any]:
        """The defaults that differ for continuous actions."""
        return {"entropy_weight": _constant(0.0)}

    def most_minibatches(self, envs: int, length: int) -> tuple[int, str]:
        """How many parts a round can be split into, and what they are made of."""
        return envs * length, "steps"


class PpoSettings(ActorCriticSettings):
    implementation = "trouper.algorithms.ppo:Ppo"
    rollout_defaults: ClassVar[dict[str, int]] = {"envs_per_shard": 8, "length": 64, "lag": 0}

    name: Literal["ppo"] = "ppo"
    lr: Schedule = _constant(1e-3)
    entropy_weight: Schedule = _constant(0.003)
    minibatches: Count = 4
    epochs: Annotated[Count, Field(le=1000)] = 4
    gae_lambda: Fraction = 0.95
    clip: Schedule = _constant(0.2)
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
        return {**super().defaults_for_box_actions(), "epochs": 10, "lr": _constant(5e-4)}


class ImpalaSettings(ActorCriticSettings):
    implementation = "trouper.algorithms.impala:Impala"
    rollout_defaults: ClassVar[dict[str, int]] = {"envs_per_shard": 8, "length": 64, "lag": 1}

    name: Literal["impala"] = "impala"
    lr: Schedule = _constant(5e-4)  # cautious, because nothing limits a step as PPO's clip does
    entropy_weight: Schedule = _constant(0.001)
    minibatches: Count = 4
    vtrace_lambda: Fraction = 1.0
    rho_clip: Positive = 1.0
    c_clip: Positive = 1.0

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "lr": _constant(1e-3)}

    def most_minibatches(self, envs: int, length: int) -> tuple[int, str]:
        return envs, "envs"


AlgorithmSettings = PpoSettings | ImpalaSettings
ALGORITHMS: dict[str, type[AlgorithmSettings]] = {"ppo": PpoSettings, "impala": ImpalaSettings}
