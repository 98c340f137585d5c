"""The configs of the off-policy actor-critics: SAC, its successors, and TD3."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trouper.actions import Action, Choices
from trouper.algorithms.configs.base import Decay, Retunable, ShapesNetworks
from trouper.algorithms.configs.off_policy import CriticsConfig, OffPolicyConfig
from trouper.errors import JobError
from trouper.networks.settings import HeadSettings, NetworkSettings, NormalizeSettings
from trouper.replay.settings import ReplaySettings
from trouper.settings import (
    AnyCase,
    Count,
    Fraction,
    NonNegative,
    PositiveOrAuto,
    RealOrAuto,
    Schedule,
    Whole,
    constant,
)

_FALLING_RATE = Schedule(
    start=1e-3, end=1e-4, steps=100_000
)  # At a steady 1e-3, a good policy can fail between rounds.


class EntropyConfig(OffPolicyConfig):
    """The keys of an algorithm that rewards its policy's entropy."""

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
            least, most = 0.0, math.log(action.size)
            fitted = self.defaulting(batch_size=128, updates_per_step=0.25, tau=0.01, lr=constant(5e-4))
        else:
            least, most = -math.inf, action.size * math.log(2)
        entropy = self.entropy_for(action)
        if entropy != self.usual_entropy(action) and not least < entropy < most:
            raise JobError(
                f"algorithm.target_entropy is {entropy:g}, which no temperature can give; these actions have an "
                f"entropy between {least:g} and {most:.3g}",
                ("algorithm", "target_entropy"),
            )
        return fitted.model_copy(update={"target_entropy": entropy})

    def remedies(self) -> dict[str, str]:
        return {"entropy": f"raise algorithm.{'target_entropy' if self.temperature == 'auto' else 'temperature'}"}

    def entropy_for(self, action: Action) -> float:
        """Gives `target_entropy` as a number. It stays `auto` in a job whose policies have unlike action spaces."""
        return self.usual_entropy(action) if self.target_entropy == "auto" else self.target_entropy

    def usual_entropy(self, action: Action) -> float:
        return 0.5 * math.log(action.size) if isinstance(action, Choices) else -float(action.size)


class SacConfig(EntropyConfig, CriticsConfig):
    implementation = "trouper.algorithms.sac:Sac"
    use = "Learning from few env steps. REDQ and DroQ, which need fewer still, are settings of it"

    name: str = "sac"
    sampled_critics: Retunable[Count | None] = None
    """Each update's targets use the lowest of only this many critics, drawn at random, as REDQ's do."""
    policy_value: Retunable[Annotated[Literal["min", "mean"], AnyCase]] = "min"
    """Whether the policy follows the lowest of the critics, or their mean, as in REDQ and DroQ."""
    policy_delay: Retunable[Count] = 1
    """The number of the critics' updates for each of the policy's."""
    dropout: ShapesNetworks[Decay] = 0.0
    """The dropout rate in the critics' hidden layers. DroQ has 0.01, with `layer_norm`."""

    @model_validator(mode="after")
    def _enough_critics(self) -> Self:
        if (self.sampled_critics or 0) > self.critics:
            raise ValueError(f"sampled_critics can't be more than critics, which is {self.critics}")
        return self

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        if self.dropout and network.critic_body.name != "mlp":
            raise JobError("algorithm.dropout needs critics whose body is mlp", ("algorithm", "dropout"))
        return super().defaults_for(network, picture_size)


class TqcConfig(EntropyConfig, CriticsConfig):
    implementation = "trouper.algorithms.tqc:Tqc"
    use = "Box tasks on which SAC's critics overestimate, and those with hindsight replay"

    name: str = "tqc"
    lr: Schedule = _FALLING_RATE
    quantiles: ShapesNetworks[Annotated[Count, Field(le=1024)]] = 25
    """The number of quantiles of the return that each critic predicts."""
    dropped_quantiles: Retunable[Whole] = 2
    """The targets leave out this many of the highest quantiles for each critic. More makes them more pessimistic."""

    @model_validator(mode="after")
    def _keep_a_quantile(self) -> Self:
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError("dropped_quantiles must be less than quantiles")
        return self

    def fitted(self, action: Action) -> Self:
        self._require_box(action)
        return super().fitted(action)


class CrossQConfig(EntropyConfig):
    implementation = "trouper.algorithms.crossq:CrossQ"
    use = "Box tasks with costly steps. It needs fewer than SAC, and more time for each"

    name: str = "crossq"
    lr: Schedule = _FALLING_RATE
    adam_betas: tuple[Decay, Decay] = (0.5, 0.999)
    critics: ShapesNetworks[Annotated[Count, Field(le=64)]] = 2
    """The number of critics. Targets use the lowest value of them all."""
    critic_lr: Retunable[Schedule | None] = None
    """The critics' learning rate, if it is not `lr`."""
    policy_delay: Retunable[Count] = 3
    """The number of the critics' updates for each of the policy's."""
    renorm_after: Retunable[Whole] = 100_000
    """The number of updates after which the critics' batch normalisation becomes batch renormalisation."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        if network.memory != "none":
            raise JobError(f"{self.name} trains no recurrent policy; use sac or tqc", ("network", "memory"))
        return super().defaults_for(network, picture_size)

    def fitted(self, action: Action) -> Self:
        self._require_box(action)
        return super().fitted(action)


class FlashSacConfig(EntropyConfig, CriticsConfig):
    implementation = "trouper.algorithms.flashsac:FlashSac"
    use = "The first choice for Box actions from few env steps, whatever the scale of the rewards"

    name: str = "flashsac"
    gamma: Fraction = 0.995  # At 0.99, a fall after 300 steps costs so little that a robot may sprint into it.
    lr: Schedule = Schedule(start=1e-3, end=1e-4, steps=300_000)
    batch_size: Annotated[Count, Field(le=2**20)] = 128
    tau: Annotated[Fraction, Field(gt=0)] = 0.02
    warmup_steps: Whole = 10_000
    """Env steps with random actions before the first update. The default is 2,000 for each dimension of the action,
    within 3,000 and 10,000, and 0 with a dataset."""
    layer_norm: bool = True
    temperature: PositiveOrAuto = "auto"
    """The weight of the entropy, against returns that lie within ±5. `auto` starts at 0.01 and is tuned to
    `target_entropy`; a number is fixed."""
    critics: ShapesNetworks[Annotated[Count, Field(le=64)]] = 2
    """The number of critics. The policy follows their mean."""
    pessimism: Retunable[Fraction] = 0.3
    """At 1 the targets come from the critic with the lowest value, and at 0 from the mean of them all."""
    atoms: ShapesNetworks[Annotated[Count, Field(ge=2, le=1024)]] = 101
    """The number of returns within ±5 that each critic gives a probability for."""
    policy_delay: Retunable[Count] = 2
    """The number of the critics' updates for each of the policy's."""
    normalize_weights: Retunable[bool] = True
    """After each step, gives the weights of each of the critics' hidden units a norm of 1, if their body is `mlp`."""

    def normalize_defaults(self) -> dict[str, Any]:
        return {"rewards": "bounded"}

    def require_rewards(self, normalize: NormalizeSettings, replay: ReplaySettings | None) -> None:
        if replay and replay.hindsight:
            message = f"the critics of {self.name} span only the env's own returns, and not hindsight's; use tqc or sac"
            raise JobError(message, ("replay", "hindsight"))
        for key, is_wrong in (
            ("rewards", normalize.rewards != "bounded"),
            ("reward_scale", normalize.reward_scale > 1),
        ):
            if is_wrong:
                message = f"{self.name} scales the rewards to fit its critics; remove normalize.{key}, or use sac"
                raise JobError(message, ("normalize", key))

    def fitted(self, action: Action) -> Self:
        self._require_box(action)
        # After a short warm-up, a robot with many joints often learns a poor gait, such as sliding on its back.
        warmup_steps = min(self.warmup_steps, max(3000, 2000 * action.size))
        return super().fitted(action).defaulting(warmup_steps=warmup_steps)

    def warmup_correlation(self, action: Action) -> float:
        """The policy explores little, so the warm-up must. Correlated actions would topple a robot with many joints."""
        return 0.9 if action.size <= 2 else 0.0

    def default_n_step(self, action: Action) -> int:
        return 2


class Td3Config(CriticsConfig):
    implementation = "trouper.algorithms.td3:Td3"
    use = "Box actions with a deterministic policy"

    name: str = "td3"
    policy_delay: Retunable[Count] = 2
    """The number of the critics' updates for each of the policy's."""
    exploration_noise: Retunable[Schedule] = constant(0.1)
    """The deviation of the noise on the actors' actions, whose bounds are -1 and 1."""
    target_noise: Retunable[NonNegative] = 0.2
    """The deviation of the noise on the target policy's actions."""
    target_noise_clip: Retunable[NonNegative] = 0.5
    """That noise's limit."""

    def defaults_for(self, network: NetworkSettings, picture_size: int) -> dict[str, Any]:
        self._refuse_own_head(network)
        return super().defaults_for(network, picture_size)

    def fitted(self, action: Action) -> Self:
        self._require_box(action)
        return self.defaulting(target_interval=self.policy_delay)

    def head(self, action: Action) -> HeadSettings:
        return HeadSettings("deterministic", action.size, from_replay=True)

    def exploration(self) -> tuple[Schedule, Schedule]:
        return constant(0), self.exploration_noise
