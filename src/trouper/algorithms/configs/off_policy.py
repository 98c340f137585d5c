"""What the configs of off-policy algorithms, which learn from a replay buffer, share."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from trouper.actions import Action, Choices, Ranges
from trouper.algorithms.configs.base import OptimizerConfig, Retunable, ShapesNetworks
from trouper.errors import JobError
from trouper.networks.settings import HeadSettings, NetworkSettings
from trouper.replay.settings import ReplaySettings
from trouper.settings import Count, Fraction, Positive, Schedule, Whole, constant

_SEQUENCES = 16  # in a recurrent policy's minibatch, by default


def replay_defaults(envs_per_shard: int) -> dict[str, dict[str, Any]]:
    return {
        "rollout": {"shards": 2, "envs_per_shard": envs_per_shard, "length": 64, "lag": 1},
        "network": {"hidden": (256, 256), "activation": "relu"},
        "normalize": {"values": False},
        "replay": {},
    }


class OffPolicyConfig(OptimizerConfig):
    """The config of an algorithm whose model is a `PolicyModel`, and whose `update` takes `Transitions`."""

    section_defaults = replay_defaults(envs_per_shard=2)
    online_by_default: ClassVar[bool] = True  # whether a job with a dataset also steps its env
    only_imitates: ClassVar[bool] = False  # so that it needs a dataset, and has no use for its own steps

    batch_size: Retunable[Annotated[Count, Field(le=2**20)]] = 256
    """The number of samples in an update. With pictures, DQN's default is 32. For a recurrent policy it is the number
    of sequences, 16 by default."""
    updates_per_step: Annotated[Positive, Field(le=1000)] = 1.0
    """Gradient steps for each env step after the warm-up, however many envs there are. For a recurrent policy the
    default is at most 0.25."""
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

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        defaults: dict[str, Any] = {"lr": constant(3e-4)} if picture_size else {}
        return defaults | self._defaults_for_memory(network)

    def default_n_step(self, action: Action) -> int:
        return 3 if isinstance(action, Choices) else 1

    def warmup_correlation(self, action: Action) -> float:
        """Gives the correlation of one random Box action with the next."""
        return 0.0

    def fitted_sequences(self, replay: ReplaySettings, network: NetworkSettings) -> ReplaySettings:
        """Fills in the keys of the `replay` section for a recurrent policy. It refuses sequences that don't suit."""
        return replay.with_sequences(length=16, burn_in=8)

    def _defaults_for_memory(self, network: NetworkSettings) -> dict[str, Any]:
        if network.memory == "none":
            return {}
        return {"batch_size": _SEQUENCES, "updates_per_step": min(0.25, self.updates_per_step)}

    def _require_box(self, action: Action) -> None:
        if not isinstance(action, Ranges):
            raise self._refusal("Box", action)
        self._require_bounds(action)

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
