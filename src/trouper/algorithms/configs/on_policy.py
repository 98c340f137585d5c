"""The configs of on-policy algorithms, which learn from each round's own trajectories."""

import logging
from typing import Annotated, Any, ClassVar, Self

from pydantic import ConfigDict, Field, model_validator

from trouper.actions import Action
from trouper.algorithms.configs.base import AlgorithmConfig, Decay, OptimizerConfig, Retunable
from trouper.errors import JobError
from trouper.networks.settings import HeadSettings, NetworkSettings
from trouper.objects import is_placeholder
from trouper.settings import (
    Count,
    Fraction,
    FractionSchedule,
    NonNegative,
    Positive,
    Schedule,
    can_be_imported,
    constant,
)

log = logging.getLogger(__name__)

_LARGEST_GRID = 1000  # elements. A picture as small as MiniGrid's or MinAtar's needs no lower learning rate in PPO.


def _section_defaults(lag: int) -> dict[str, dict[str, Any]]:
    return {"rollout": {"envs_per_shard": 8, "length": 64, "lag": lag}}


class OnPolicyConfig(AlgorithmConfig):
    """The config of an algorithm whose `update` takes a `Rollout`. Its model has a critic, or a greedy head."""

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


class AutoConfig(OnPolicyConfig):
    """It stands for a built-in algorithm until the env's spaces are known, so it takes only the keys that all have."""

    name: str = "auto"


class MinibatchConfig(OnPolicyConfig, OptimizerConfig):
    """The keys of an algorithm that splits each round into minibatches."""

    minibatches: Retunable[Count] = 4
    """The number of parts of a round, which need not be equal. IMPALA, and a recurrent policy, split it by env."""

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


class ActorCriticConfig(MinibatchConfig):
    """What the policy gradient algorithms share."""

    normalizes_values = True

    max_grad_norm: Positive | None = 0.5
    adam_epsilon: Positive = 1e-5
    critic_lr: Retunable[Schedule | None] = None
    """The learning rate of the critic's own layers, if it is not `lr`."""
    entropy_weight: Retunable[Schedule] = constant(0.003)
    """The weight of the entropy bonus."""
    value_weight: Retunable[NonNegative] = 0.5
    """The weight of the critic's squared error."""

    def fitted(self, action: Action) -> Self:
        return self if action.sizes else self.defaulting(**self.defaults_for_box_actions())

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        return {"lr": constant(5e-4)} if picture_size else {}

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {"entropy_weight": constant(0.0)}

    def remedies(self) -> dict[str, str]:
        remedies = {
            "entropy": "raise algorithm.entropy_weight, or lower algorithm.lr",
            "critic": "raise algorithm.critic_lr",
            "kl": "lower algorithm.lr",
        }
        if not self.value_weight:
            remedies["frozen_critic"] = "raise algorithm.value_weight"
        elif self.critic_lr and max(self.critic_lr.start, self.critic_lr.end) < 1e-5:
            remedies["frozen_critic"] = remedies["critic"]
        return remedies


class PpoConfig(ActorCriticConfig):
    implementation = "trouper.algorithms.ppo:Ppo"
    use = "The first choice for any env whose steps are cheap. RPO, A2C and MAPPO are settings of it"

    name: str = "ppo"
    entropy_weight: Schedule = constant(0.01)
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
    rpo_alpha: Retunable[NonNegative] = 0.0
    """In updates, the means of Box actions are moved by uniform noise of up to this, which keeps the entropy up. That
    is RPO, whose usual value is 0.5."""
    barrier_weight: Retunable[Schedule] = constant(0.0)
    """The weight of the KL from uniform play over the legal options to the policy. Unlike the entropy's, its pull
    doesn't fade as an option gets rare. It leaves Box actions alone."""
    magnet_weight: NonNegative = 0.0
    """The weight of the KL to a slow average of the policy, which makes [self-play
    converge](leagues.md#mmd)."""
    magnet_steps: Count = 500_000
    """The number of env steps in which that average closes 63% of its gap to the policy."""
    symmetry: str | None = None
    """A class that [mirrors observations and actions](tensor-envs.md#symmetry), as `module:name`."""
    augment: bool = True
    """With `symmetry`, each minibatch also holds its steps' mirror images."""
    mirror_weight: NonNegative = 0.0
    """With `symmetry`, the weight of the squared gap between the policy's mean action and its mirror image's."""

    @model_validator(mode="after")
    def _one_rule_for_the_rate(self) -> Self:
        if self.adaptive_kl and not self.lr.constant:
            raise ValueError("adaptive_kl steers the learning rate, so lr must be one number, not a schedule")
        if self.rpo_alpha and (self.adaptive_kl or self.target_kl):
            raise ValueError("rpo_alpha's noise would count in the KL that adaptive_kl and target_kl go by; choose one")
        return self

    def fitted(self, action: Action) -> Self:
        for key in ("bounds_weight", "rpo_alpha"):
            if getattr(self, key) and sum(action.sizes) == action.size:
                log.warning(f"algorithm.{key} has no effect without Box actions")
        symmetry, weight = self.symmetry, self.mirror_weight
        for is_wrong, key, problem in (
            (symmetry and ":" not in symmetry and not is_placeholder(symmetry), "symmetry", "must be module:name"),
            (symmetry and not (self.augment or weight), "symmetry", "has no effect without augment or mirror_weight"),
            (weight and not symmetry, "mirror_weight", "needs symmetry, which names the class that mirrors"),
            (weight and action.sizes, "mirror_weight", "needs Box actions; remove it"),
        ):
            if is_wrong:
                raise JobError(f"algorithm.{key} {problem}", ("algorithm", key))
        return super().fitted(action)

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        if self.symmetry and network.memory != "none":
            message = "algorithm.symmetry can't mirror a hidden state; remove it, or network.memory"
            raise JobError(message, ("algorithm", "symmetry"))
        return super().defaults_for(network, picture_size) if picture_size > _LARGEST_GRID else {}

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "epochs": 10, "lr": constant(5e-4)}

    def remedies(self) -> dict[str, str]:
        remedies = super().remedies()
        if not self.target_kl:
            remedies["kl"] += ", or set algorithm.target_kl=0.03"
        if self.rpo_alpha:  # Its noise counts in the KL.
            del remedies["kl"]
        return remedies

    def retunable_keys(self) -> list[str]:
        """An adaptive rate is part of the saved state."""
        return [key for key in super().retunable_keys() if not (self.adaptive_kl and key == "lr")]


class ImpalaConfig(ActorCriticConfig):
    implementation = "trouper.algorithms.impala:Impala"
    use = "Many actors, or slow envs, since acting overlaps learning"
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


class PpgConfig(ActorCriticConfig):
    implementation = "trouper.algorithms.ppg:Ppg"
    use = "Pictures with many levels, where the critic's features help the policy"

    name: str = "ppg"
    epochs: Retunable[Annotated[Count, Field(le=1000)]] = 2
    """The number of passes over a round in the policy phase."""
    gae_lambda: Retunable[Fraction] = 0.95
    """GAE's trade of bias for variance."""
    clip: Retunable[Schedule] = constant(0.2)
    """The clip range of the probability ratio."""
    policy_rounds: Retunable[Count] = 32
    """The number of rounds between auxiliary phases. Their steps are kept in memory, and in checkpoints."""
    auxiliary_epochs: Retunable[Annotated[Count, Field(le=1000)]] = 6
    """The number of passes over those rounds in an auxiliary phase."""
    clone_weight: Retunable[NonNegative] = 1.0
    """The weight of the KL that keeps the policy as it was during an auxiliary phase."""

    def defaults_for_box_actions(self) -> dict[str, Any]:
        return {**super().defaults_for_box_actions(), "epochs": 8, "lr": constant(5e-4)}


class MmdConfig(ActorCriticConfig):
    """Its penalties are weighed against the returns in units of their deviation, so they fit any scale of reward."""

    implementation = "trouper.algorithms.mmd:Mmd"
    use = "Self-play, above all with hidden information. It is what `league: {}` gets"
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "rollout": {"envs_per_shard": 64, "length": 16, "lag": 0},
        "network": {"hidden": (128, 128), "activation": "relu"},
    }
    prefers_central_critic = True

    name: str = "mmd"
    gamma: Fraction = 0.999
    lr: Schedule = constant(5e-3)
    critic_lr: Schedule | None = constant(3e-3)
    adam_betas: tuple[Decay, Decay] = (0.0, 0.999)  # Momentum widens the circles around an equilibrium.
    adam_epsilon: Positive = 1e-8
    minibatches: Count = 2
    entropy_weight: Schedule = constant(0.01)
    epochs: Retunable[Annotated[Count, Field(le=1000)]] = 1
    """The number of passes over a round."""
    gae_lambda: Retunable[Fraction] = 0.5
    """The returns' trade of bias for variance. At 0 they are those of one-step expected SARSA."""
    barrier_weight: Retunable[Schedule] = Schedule(start=0.04, end=0.01, steps=1_000_000)
    """The weight of the KL from uniform play over the legal options to the policy. Unlike the entropy's, its pull
    doesn't fade as an option gets rare."""
    magnet_weight: Retunable[NonNegative] = 0.15
    """The weight of the KL to a slow average of the policy."""
    magnet_steps: Count = 200_000
    """The number of env steps in which that average closes 63% of its gap to the policy."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        if network.head:
            raise JobError(f"{self.name} needs the built-in action head; remove it, or use ppo", ("network", "head"))
        return {"lr": constant(5e-4), "critic_lr": None} if picture_size else {}

    def fitted(self, action: Action) -> Self:
        self._require_discrete(action)
        return self

    def head(self, action: Action) -> HeadSettings:
        return HeadSettings("categorical", action.size, q_critic=True)


class PqnConfig(MinibatchConfig):
    implementation = "trouper.algorithms.pqn:Pqn"
    use = "Q-learning on many cheap envs, with no replay buffer"
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "rollout": {"envs_per_shard": 8, "length": 32, "lag": 0},
        "network": {"hidden": (128, 128), "activation": "relu"},
        "normalize": {"values": False},
    }

    name: str = "pqn"
    lr: Schedule = Schedule(start=1e-3, end=1e-4, steps=500_000)
    max_grad_norm: Positive | None = 10.0
    minibatches: Count = 8
    epochs: Retunable[Annotated[Count, Field(le=1000)]] = 4
    """The number of passes over a round."""
    q_lambda: Retunable[Fraction] = 0.9
    """The targets' trade of bias for variance. At 0 they are those of one-step Q-learning."""
    epsilon: Retunable[FractionSchedule] = Schedule(start=1, end=0.05, steps=100_000)
    """The share of random actions."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        self._require_one_q_network(network)
        return {"lr": constant(2.5e-4)} if picture_size else {}

    def fitted(self, action: Action) -> Self:
        self._require_discrete(action)
        return self

    def head(self, action: Action) -> HeadSettings:
        return HeadSettings("greedy", action.size, layer_norm=True)

    def exploration(self) -> tuple[Schedule, Schedule]:
        return self.epsilon, constant(0)
