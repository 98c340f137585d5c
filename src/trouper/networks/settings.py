"""The job's `network` and `normalize` sections."""

from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from trouper.settings import (
    AnyCase,
    BoolOrAuto,
    Count,
    Importable,
    Kwargs,
    Names,
    Positive,
    Real,
    Section,
    can_be_imported,
)
from trouper.spaces import Leaf

VARIANCE_FLOOR = 1e-8
LAYER_NORM_FLOOR = 1e-5
LOG_STD_RANGE = (-20.0, 2.0)  # of a squashed Gaussian
ILLEGAL_LOGIT = -1e30  # finite, so that a probability of 0 times its logarithm is 0
PADDING_LOGIT = 2 * ILLEGAL_LOGIT  # never chosen, even on a step where nothing is legal
ENCODERS = ("nature", "resnet", "flat")


def _encoder(name: str) -> str:
    name = name.strip() if ":" in name else name.strip().lower()
    if name not in ENCODERS and not can_be_imported(name):
        raise ValueError("must be nature, resnet (IMPALA's), flat, or module:name in a module other than the script")
    return name


class InitSettings(Section):
    run: Annotated[str, Field(min_length=1)]
    """A run folder, or `hf://OWNER/NAME`. A relative path is tried from the job file's folder and then the working
    one."""
    checkpoint: Annotated[str | int, PlainValidator(lambda given: given if type(given) is int else str(given))] = (
        "final"
    )
    """Or `best`, or a step."""
    trust_code: bool = False
    """Lets a run from the Hub [import the code that it names](sharing.md#code)."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"run": str(value)} if isinstance(value, str | int | PathLike) else value


class NetworkSettings(Section):
    hidden: Annotated[tuple[Annotated[Count, Field(le=16384)], ...], Field(max_length=32)] = (64, 64)
    """Layer sizes of the policy, and of each separate critic."""
    activation: Annotated[Literal["tanh", "relu", "elu"], AnyCase] = "tanh"
    """Of those layers."""
    encoder: Annotated[str, Importable, AfterValidator(_encoder)] = "nature"
    """The [CNN for pictures](networks.md#pictures): `nature`, `resnet` or `flat`. `module:name` is [your
    own](extending.md#an-encoder)."""
    encoder_kwargs: Kwargs = Field({})
    """The arguments of your own encoder."""
    channels: Annotated[Literal["auto", "first", "last"], AnyCase] = "auto"
    """Where a picture has them."""
    memory: Annotated[Literal["none", "lstm", "gru"], AnyCase, BeforeValidator(lambda given: given or "none")] = "none"
    """A [recurrent layer](networks.md#memory), for PPO and IMPALA."""
    memory_size: Annotated[Count, Field(le=8192)] = 64
    """Its units."""
    critic_only: Names = ()
    """Keys of the observation that [only the critic sees](networks.md#a-critic-that-sees-more)."""
    central_critic: bool = False
    """With several agents, [the critic sees them all](agents.md#a-central-critic)."""
    log_std: Annotated[Real, Field(ge=-20, le=5)] = 0.0
    """The first log-deviation of Box actions, except in TD3."""
    init_from: InitSettings | None = None
    """A run whose [weights to start from](networks.md#starting-from-an-earlier-run)."""

    @property
    def own_encoder(self) -> bool:
        return self.encoder not in ENCODERS

    @model_validator(mode="after")
    def _kwargs_have_a_taker(self) -> Self:
        if self.encoder_kwargs and not self.own_encoder:
            raise ValueError("encoder_kwargs are for an encoder of your own, given as encoder: module:name")
        return self


@dataclass(frozen=True)
class HeadSettings:
    """What the algorithm makes of the policy network. `networks/heads.py` describes each kind."""

    kind: Literal["categorical", "greedy", "gaussian", "mixed", "squashed", "deterministic"]
    actions: int  # options and dimensions, all together
    from_replay: bool = False
    duelling: bool = False
    support: tuple[float, ...] = ()  # the returns that a distributional head gives logits for
    follows: tuple[bool, bool] = (False, False)  # whether the support's low and high ends follow the returns
    layer_norm: bool = False
    sizes: tuple[int, ...] = ()  # mixed: the options of each choice

    @property
    def width(self) -> int:
        """The number of the network's outputs."""
        return (
            2 * self.actions if self.kind == "squashed" else (self.actions + self.duelling) * (len(self.support) or 1)
        )


_FLAG = TypeAdapter(bool)
_NAMES: TypeAdapter[tuple[str, ...]] = TypeAdapter(Names)


def _flag_or_keys(value: Any) -> bool | tuple[str, ...]:
    with suppress(ValidationError):
        return _FLAG.validate_python(value)
    with suppress(ValidationError):
        return _NAMES.validate_python(list(value) if isinstance(value, list | tuple) else [value]) or False
    raise ValueError("must be true, false, or a list of keys of the observation")


def _as_data(value: bool | tuple[str, ...]) -> bool | list[str]:
    return value if isinstance(value, bool) else list(value)


class NormalizeSettings(Section):
    observations: Annotated[bool | tuple[str, ...], PlainValidator(_flag_or_keys), PlainSerializer(_as_data)] = True
    """[Standardises Box observations](networks.md#normalising) by their running moments: all of them, or those under
    these keys of a Dict."""
    pixels: bool = False
    """[Standardises each pixel](networks.md#pictures) of a picture too."""
    values: bool = True
    """PPO's or IMPALA's critic learns standardised returns, so the scale of the rewards doesn't matter."""
    rewards: BoolOrAuto = False
    """Divides rewards by the deviation of the discounted running return. `auto`, for an algorithm with a replay,
    [rescales only very large or very small ones](replay.md#the-scale-of-the-rewards)."""
    reward_clip: Positive | None = None
    """Clips the rewards that are learned from to ± this; 1 by default for Atari. Logs keep the env's own."""
    reward_scale: Positive = 1.0
    """Multiplies the rewards that are learned from, after the two above."""
    observation_clip: Positive | None = None
    """Clips standardised observations to ± this many deviations, 10 by default. Without the normaliser, it is in their
    own units."""

    def standardises(self, leaf: Leaf) -> bool:
        if leaf.kind != "real":
            return leaf.kind == "pixels" and self.pixels
        if isinstance(self.observations, bool):
            return self.observations
        # A central critic has each agent's leaves under a longer name. An env's own state has no such keys.
        _, found, key = f".{leaf.name}.".partition(".obs.")
        return not found or key.startswith(tuple(f"{wanted}." for wanted in self.observations))

    def limit(self, leaf: Leaf) -> float | None:
        """In standard deviations for a leaf that is standardised, and otherwise in its own units."""
        if self.standardises(leaf):
            return self.observation_clip or 10.0
        return self.observation_clip if leaf.kind == "real" else None

    def encoded(self, leaf: Leaf) -> Leaf:
        """What an encoder is given: pixels that have been standardised are real numbers like any others."""
        return leaf.model_copy(update={"kind": "real", "scale": 1.0}) if self.standardises(leaf) else leaf
