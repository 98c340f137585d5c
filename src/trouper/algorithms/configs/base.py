"""What the config of every algorithm has."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import ConfigDict, Field

from trouper.actions import Action, Choices, describe_kind
from trouper.errors import JobError
from trouper.networks.settings import CriticSettings, HeadSettings, InitSettings, NetworkSettings, NormalizeSettings
from trouper.replay.settings import ReplaySettings
from trouper.settings import Fraction, NonNegative, Positive, Real, Schedule, Section, constant

T = TypeVar("T")


@dataclass(frozen=True)
class _Mark:
    name: str


_RETUNABLE, _SHAPES_NETWORKS = _Mark("retunable"), _Mark("shapes networks")

Retunable = Annotated[T, _RETUNABLE]
"""The type of a key that a run which continues from another may change. No saved state may depend on it."""
ShapesNetworks = Annotated[T, _SHAPES_NETWORKS]
"""The type of a key that must match for `network.init_from` to take an earlier run's networks."""

Decay = Annotated[Real, Field(ge=0, lt=1)]


class AlgorithmConfig(Section):
    """The job's `algorithm` section. It is all that the rest of Trouper knows of an algorithm, and needs no torch."""

    model_config = ConfigDict(validate_default=True)
    implementation: ClassVar[str]  # of a built-in one, as module:name
    use: ClassVar[str] = ""  # when to pick a built-in one, for the docs
    section_defaults: ClassVar[dict[str, dict[str, Any]]]  # for the job's other sections
    normalizes_values: ClassVar[bool] = False  # whether `normalize.values` has any effect
    prefers_central_critic: ClassVar[bool] = False  # the default of `network.central_critic`, with several agents

    name: str = ""
    gamma: Retunable[Fraction] = 0.99
    """The discount factor."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        """Gives the defaults that differ for this network. It refuses one that it can't train."""
        return {}

    def fitted(self, action: Action) -> Self:
        """Fills in the defaults that follow the action space or another key. It refuses a space it can't learn."""
        return self

    @abstractmethod
    def head(self, action: Action) -> HeadSettings:
        """Says how the policy network's outputs become actions."""

    def exploration(self) -> tuple[Schedule, Schedule]:
        """For a `PolicyModel` after any warm-up: the share of random actions, and the deviation of others' noise."""
        return constant(0), constant(0)

    def epsilon_power(self, shard: int, shards: int) -> float:
        """An env shard raises the share of random actions to this power."""
        return 1.0

    @property
    def named_teacher(self) -> InitSettings | None:
        """The run whose policy the algorithm is given, if its config has a key `teacher` that names one."""
        teacher = getattr(self, "teacher", None)
        return teacher if isinstance(teacher, InitSettings) else None

    @property
    def named_symmetry(self) -> str | None:
        """The class that mirrors its steps, if its config declares a key `symmetry` that names one."""
        symmetry = getattr(self, "symmetry", None) if "symmetry" in type(self).model_fields else None
        return symmetry if isinstance(symmetry, str) else None

    def normalize_defaults(self) -> dict[str, Any]:
        """Gives the defaults of the job's `normalize` section that follow from this one's keys."""
        return {}

    def require_rewards(self, normalize: NormalizeSettings, replay: ReplaySettings | None) -> None:
        """Refuses the keys that would give it rewards from which it can't learn."""

    def warnings(self, metrics: Mapping[str, float]) -> dict[str, str]:
        """Gives, by kind, what a round's metrics show to be going wrong."""
        return {}

    def remedies(self) -> dict[str, str]:
        """Gives what to change for each diagnosis that applies to it, of `entropy`, `critic` and `kl`.

        `frozen_critic` is there too if its own keys keep the critic from learning.
        """
        return {}

    def retunable_keys(self) -> list[str]:
        return self._marked(_RETUNABLE)

    def shaping_keys(self) -> list[str]:
        return self._marked(_SHAPES_NETWORKS)

    def _refusal(self, needs: str, action: Action) -> JobError:
        others = {"discrete": "dqn, sac, ", "box": "sac, td3, "}.get(action.kind, "")
        return JobError(
            f"{self.name} needs {needs} actions, and this env's are {describe_kind(action)}; use {others}ppo or impala",
            ("algorithm",),
        )

    def _require_discrete(self, action: Action) -> None:
        if not isinstance(action, Choices):
            raise self._refusal("Discrete", action)

    def _refuse_own_head(self, network: NetworkSettings) -> None:
        if network.head:
            message = f"the policy of {self.name} has no distribution for network.head to give; use network.body"
            raise JobError(message, ("network", "head"))

    def _require_one_q_network(self, network: NetworkSettings) -> None:
        self._refuse_own_head(network)
        if network.critic != CriticSettings():
            raise JobError(f"{self.name} has no separate critic; move its keys up to network", ("network", "critic"))
        if network.central_critic:
            message = f"{self.name} acts by its own values, so it has no critic to make central; use qmix, sac or mappo"
            raise JobError(message, ("network", "central_critic"))
        if network.critic_only and not self.named_teacher:
            raise JobError(
                f"{self.name} acts by its own values, so it has no separate critic to see {network.critic_only[0]!r}; "
                "use sac or ppo, or show it to the policy with network.critic_only=[]",
                ("network", "critic_only"),
            )

    @classmethod
    def _marked(cls, mark: _Mark) -> list[str]:
        """A subclass that gives a key another default need not repeat its mark."""
        fields = [kind.model_fields for kind in cls.__mro__ if issubclass(kind, AlgorithmConfig)]
        return [name for name in cls.model_fields if any(mark in own[name].metadata for own in fields if name in own)]


class OptimizerConfig(AlgorithmConfig):
    """The keys of an algorithm that learns with `trouper.optim.Adam`."""

    lr: Retunable[Schedule] = constant(1e-3)
    """The learning rate. [Pictures](networks.md#pictures) lower its default."""
    max_grad_norm: Retunable[Positive | None] = None
    """The limit of the gradients' norm. `null` turns clipping off."""
    weight_decay: Retunable[NonNegative] = 0.0
    """AdamW's decoupled weight decay. Biases don't decay."""
    adam_betas: Retunable[tuple[Decay, Decay]] = (0.9, 0.999)
    """The decay rates of Adam's two moments."""
    adam_epsilon: Retunable[Positive] = 1e-8
    """The number that Adam adds to its denominator."""

    @property
    def adam(self) -> dict[str, Any]:
        """The keyword arguments of `trouper.optim.Adam`."""
        return {
            "max_grad_norm": self.max_grad_norm,
            "weight_decay": self.weight_decay,
            "betas": self.adam_betas,
            "eps": self.adam_epsilon,
        }
