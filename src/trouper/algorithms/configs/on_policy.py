"""The configs of on-policy algorithms, which learn from each round's own trajectories."""

import logging
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from trouper.actions import Action
from trouper.algorithms.configs.base import AlgorithmConfig, OptimizerConfig, Retunable
from trouper.errors import JobError
from trouper.networks.settings import HeadSettings, NetworkSettings
from trouper.settings import Count, Fraction, NonNegative, Positive, Schedule, can_be_imported, constant

log = logging.getLogger(__name__)


def _section_defaults(lag: int) -> dict[str, dict[str, Any]]:
    return {"rollout": {"envs_per_shard": 8, "length": 64, "lag": lag}}


class OnPolicyConfig(AlgorithmConfig):
    """The config of an algorithm whose model is an `ActorCritic`, and whose `update` takes a `Rollout`."""

    section_defaults = _section_defaults(lag=0)

    def head(self, action: Action) -> HeadSettings:
        if action.kind in ("multi", "group"):
            return HeadSettings("mixed", action.size, sizes=action.sizes)
        return HeadSettings("categorical" if action.sizes else "gaussian", action.size)

    def fitted_to_round(self, envs: int, length: int, network: NetworkSettings, learners: int) -> Self:
        """Fits the keys to each learner's part of a round, which has so many envs."""
        return self

    def least_steps(self) -> int:
        """Gives the fewest steps that a learner can learn from in a round."""
        return 1

    def least_envs(self, network: NetworkSettings) -> int:
        """Gives the fewest envs likewise. Each learner's envs start at a multiple of that."""
        return 1


class OwnConfig(OnPolicyConfig):
    """The keys of the user's algorithm at `module:name`, before its own config has read them or where it has none."""

    model_config = ConfigDict(extra="allow")
    section_defaults = _section_defaults(lag=0) | {"normalize": {"values": False}}

    @model_validator(mode="after")
    def _importable(self) -> Self:
        if not can_be_imported(self.name):
            raise ValueError("an algorithm of your own is named module:name")
        return self

    def retunable_keys(self) -> list[str]:
        """Any of its arguments may be part of its saved state."""
        return []


class ActorCriticConfig(OnPolicyConfig, OptimizerConfig):
    """What PPO and IMPALA share."""

    normalizes_values = True

    max_grad_norm: Positive | None = 0.5
    adam_epsilon: Positive = 1e-5
    critic_lr: Retunable[Schedule | None] = None
    """The learning rate of the critic's own layers, if it is not `lr`."""
    entropy_weight: Retunable[Schedule] = constant(0.003)
    """The weight of the entropy bonus."""
    value_weight: Retunable[NonNegative] = 0.5
    """The weight of the critic's squared error."""
    minibatches: Retunable[Count] = 4
    """The number of parts of a round, which need not be equal. IMPALA, and a recurrent policy, split it by env."""

    def fitted(self, action: Action) -> Self:
        return self if action.sizes else self.defaulting(**self.defaults_for_box_actions())

    def defaults_for(self, network: NetworkSettings, pictures: bool) -> dict[str, Any]:
        return {"lr": constant(5e-4)} if pictures else {}

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {"entropy_weight": constant(0.0)}

    def splits_by_env(self, network: NetworkSettings) -> bool:
        """Whether a minibatch is made of whole trajectories, and not of single steps."""
        return network.memory != "none"

    def fitted_to_round(self, envs: int, length: int, network: NetworkSettings, learners: int) -> Self:
        """The default gives way to a small round. A number that the user chose doesn't."""
        most, unit = (envs, "envs") if self.splits_by_env(network) else (envs * length, "steps")
        if self.minibatches > most and "minibatches" in self.model_fields_set:
            each = " for each learner" if learners > 1 else ""
            raise JobError(
                f"algorithm.minibatches is {self.minibatches}, but a round has only {most} {unit}{each} to "
                "split; lower it, or enlarge the rollout",
                ("algorithm", "minibatches"),
            )
        return self.defaulting(minibatches=min(self.minibatches, most))

    def least_steps(self) -> int:
        return self.minibatches

    def least_envs(self, network: NetworkSettings) -> int:
        return self.minibatches if self.splits_by_env(network) else 1


class PpoConfig(ActorCriticConfig):
    implementation = "trouper.algorithms.ppo:Ppo"

    name: str = "ppo"
    epochs: Retunable[Annotated[Count, Field(le=1000)]] = 4
    """The number of passes over a round."""
    gae_lambda: Retunable[Fraction] = 0.95
    """GAE's trade of bias for variance."""
    clip: Retunable[Schedule] = constant(0.2)
    """The clip range of the probability ratio."""
    value_clip: Retunable[Positive | None] = None
    """The clip range of the critic's change, in its normalised units."""
    normalize_advantages: Retunable[bool] = True
    """Standardises the advantages over the whole round."""
    target_kl: Retunable[Positive | None] = None
    """Ends a round's updates at the first minibatch whose KL exceeds it."""
    adaptive_kl: Positive | None = None
    """rl_games' rule, after each epoch: `lr` is divided by 1.5 above twice this KL, and multiplied by 1.5 below half of
    it, within 1e-6 and 1e-2. A common value is 0.008."""
    bounds_weight: Retunable[NonNegative] = 0.0
    """The weight of rl_games' bounds loss: the square of how far each mean of a Box action lies beyond ±1.1. A common
    value is 1e-4."""
    barrier_weight: Retunable[Schedule] = constant(0.0)
    """The weight of the KL from uniform play over the legal options to the policy. Unlike the entropy's, its pull
    doesn't fade as an option gets rare. It leaves Box actions alone."""
    magnet_weight: NonNegative = 0.0
    """The weight of the KL to a slow average of the policy, which makes [self-play
    converge](leagues.md#converging-in-games-of-hidden-information)."""
    magnet_steps: Count = 500_000
    """The number of env steps in which that average closes 63% of its gap to the policy."""

    @model_validator(mode="after")
    def _one_rule_for_the_rate(self) -> Self:
        if self.adaptive_kl and not self.lr.constant:
            raise ValueError("adaptive_kl steers the learning rate, so lr must be one number, not a schedule")
        return self

    def fitted(self, action: Action) -> Self:
        if self.bounds_weight and sum(action.sizes) == action.size:
            log.warning("algorithm.bounds_weight has no effect without Box actions")
        return super().fitted(action)

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "epochs": 10, "lr": constant(5e-4)}

    def retunable_keys(self) -> list[str]:
        """An adaptive rate is part of the saved state."""
        return [key for key in super().retunable_keys() if not (self.adaptive_kl and key == "lr")]


class ImpalaConfig(ActorCriticConfig):
    implementation = "trouper.algorithms.impala:Impala"
    section_defaults = _section_defaults(lag=1)

    name: str = "impala"
    lr: Schedule = constant(5e-4)  # cautious, because nothing limits a step as PPO's clip does
    entropy_weight: Schedule = constant(0.001)
    vtrace_lambda: Retunable[Fraction] = 1.0
    """V-trace's trade of bias for variance."""
    rho_clip: Retunable[Positive] = 1.0
    """V-trace's limit on the importance ratios of its errors."""
    c_clip: Retunable[Positive] = 1.0
    """V-trace's limit on the importance ratios of its traces."""

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "lr": constant(1e-3)}

    def splits_by_env(self, network: NetworkSettings) -> bool:
        return True
