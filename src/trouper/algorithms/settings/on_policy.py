"""The settings of the algorithms that learn from each round's own trajectories."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from trouper.actions import Action
from trouper.algorithms.settings.base import BaseSettings
from trouper.networks.settings import HeadSettings, NetworkSettings
from trouper.settings import Count, Fraction, NonNegative, Positive, Schedule, can_be_imported, constant


def _section_defaults(lag: int) -> dict[str, dict[str, Any]]:
    return {"rollout": {"envs_per_shard": 8, "length": 64, "lag": lag}}


class OnPolicySettings(BaseSettings):
    def defaults_for(self, network: NetworkSettings, pictures: bool) -> dict[str, Any]:
        return {}

    def fitted(self, action: Action) -> Self:
        return self

    def head(self, action: Action) -> HeadSettings:
        if action.kind in ("multi", "group"):
            return HeadSettings("mixed", action.size, sizes=action.sizes)
        return HeadSettings("categorical" if action.sizes else "gaussian", action.size)


class OwnSettings(OnPolicySettings):
    """The user's own algorithm, at `module:name`. Its other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    implementation = "trouper.algorithms.own:Own"
    section_defaults = _section_defaults(lag=0) | {"normalize": {"values": False}}

    @model_validator(mode="after")
    def _importable(self) -> Self:
        if not can_be_imported(self.name):
            raise ValueError("an algorithm of your own is named module:name, in a module other than the script")
        return self


class ActorCriticSettings(OnPolicySettings):
    """What PPO and IMPALA share."""

    lr: Schedule
    """Adam's rate. With pictures the default is 5e-4."""
    entropy_weight: Schedule
    """Of the policy's entropy."""
    value_weight: NonNegative = 0.5
    """Of the critic's squared error."""
    max_grad_norm: Positive | None = 0.5
    """`null` turns clipping off."""
    minibatches: Count
    """Parts of a round, which need not be equal. IMPALA, and a policy with a memory, split by env."""

    def fitted(self, action: Action) -> Self:
        return self if action.sizes else self.defaulting(**self.defaults_for_box_actions())

    def defaults_for(self, network: NetworkSettings, pictures: bool) -> dict[str, Any]:
        return {"lr": constant(5e-4)} if pictures else {}

    def defaults_for_box_actions(self) -> dict[str, Any]:
        """The defaults that differ for continuous actions."""
        return {"entropy_weight": constant(0.0)}

    def splits_by_env(self, network: NetworkSettings) -> bool:
        """Whether a minibatch is made of whole trajectories, and not of single steps."""
        return network.memory != "none"


class PpoSettings(ActorCriticSettings):
    implementation = "trouper.algorithms.ppo:Ppo"
    section_defaults = _section_defaults(lag=0)

    name: Literal["ppo"] = "ppo"
    lr: Schedule = constant(1e-3)
    entropy_weight: Schedule = constant(0.003)
    minibatches: Count = 4
    epochs: Annotated[Count, Field(le=1000)] = 4
    """Passes over a round."""
    gae_lambda: Fraction = 0.95
    """GAE's trade of bias for variance."""
    clip: Schedule = constant(0.2)
    """Of the probability ratio."""
    value_clip: Positive | None = None
    """Of the critic's change, in its normalised units."""
    normalize_advantages: bool = True
    """Over the whole round."""
    target_kl: Positive | None = None
    """Ends a round's updates at the first minibatch whose KL exceeds it."""
    adaptive_kl: Positive | None = None
    """rl_games' rule, after each epoch: `lr` is divided by 1.5 above twice this KL, and multiplied by 1.5 below half of
    it, within 1e-6 and 1e-2. A common value is 0.008."""
    bounds_weight: NonNegative = 0.0
    """Of rl_games' bounds loss: the square of how far each mean of a Box action lies beyond ±1.1. A common value is
    1e-4."""
    barrier_weight: Schedule = constant(0.0)
    """Of the KL from uniform play over the legal options to the policy. Unlike the entropy's, its pull doesn't fade as
    an option gets rare. It leaves Box actions alone."""
    magnet_weight: NonNegative = 0.0
    """Of the KL to a slow average of the policy, which makes [self-play
    converge](leagues.md#converging-in-games-of-hidden-information)."""
    magnet_steps: Count = 500_000
    """In which that average closes 63% of its gap to the policy."""

    @model_validator(mode="after")
    def _one_rule_for_the_rate(self) -> Self:
        if self.adaptive_kl and not self.lr.constant:
            raise ValueError("adaptive_kl steers the learning rate, so lr must be one number, not a schedule")
        return self

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "epochs": 10, "lr": constant(5e-4)}


class ImpalaSettings(ActorCriticSettings):
    implementation = "trouper.algorithms.impala:Impala"
    section_defaults = _section_defaults(lag=1)

    name: Literal["impala"] = "impala"
    lr: Schedule = constant(5e-4)  # cautious, because nothing limits a step as PPO's clip does
    entropy_weight: Schedule = constant(0.001)
    minibatches: Count = 4
    vtrace_lambda: Fraction = 1.0
    """V-trace's trade of bias for variance."""
    rho_clip: Positive = 1.0
    """V-trace's limit on the importance ratios of its errors."""
    c_clip: Positive = 1.0
    """V-trace's limit on the importance ratios of its traces."""

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "lr": constant(1e-3)}

    def splits_by_env(self, network: NetworkSettings) -> bool:
        return True
