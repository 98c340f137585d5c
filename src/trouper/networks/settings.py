"""The job's `network` and `normalize` sections."""

from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any, Literal, NamedTuple, Self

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

from trouper.errors import Key
from trouper.settings import (
    AnyCase,
    Count,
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
LARGEST_REWARD_SIZE, LEAST_REWARD_PEAK = 10.0, 1.0  # beyond which `normalize.rewards: auto` rescales them
RETURN_LIMIT = 5.0  # under `normalize.rewards: bounded`
PENALTY_DOUBLINGS = 12  # A rare penalty's return may be as low as -RETURN_LIMIT x 2 ** this.
ENCODERS = ("nature", "resnet", "spatial_softmax", "attention", "flat")
BODIES, MEMORIES = ("mlp", "residual"), ("none", "lstm", "gru", "transformer")
DECISION_TRANSFORMER = "trouper.algorithms.dt:DecisionTransformer"  # a core that is named as the user's are


def _built_in_or_own(built_in: tuple[str, ...]) -> AfterValidator:
    def check(name: str) -> str:
        name = name.strip() if ":" in name else name.strip().lower()
        if name not in built_in and not can_be_imported(name):
            choices = "".join(f"{known}, " for known in built_in) + "or " * bool(built_in)
            raise ValueError(f"must be {choices}module:name")
        return name

    return AfterValidator(check)


Hidden = Annotated[tuple[Annotated[Count, Field(le=16384)], ...], Field(max_length=32)]
Activation = Annotated[Literal["tanh", "relu", "leaky_relu", "elu", "selu", "silu", "gelu", "mish"], AnyCase]
BodyName = Annotated[str, _built_in_or_own(BODIES)]


class OwnModule(NamedTuple):
    """A network of the user's that a job names."""

    key: Key
    name: str
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Body:
    """The layers of the actor or of a critic, once its own keys have been laid over the shared ones."""

    name: str
    hidden: tuple[int, ...]
    activation: str
    batch_norm: bool
    own: OwnModule | None
    dropout: float = 0.0

    @property
    def is_plain_mlp(self) -> bool:
        return self.name == "mlp" and not (self.batch_norm or self.dropout)


class BodySettings(Section):
    hidden: Hidden | None = None
    """It replaces `network.hidden` for this network."""
    activation: Activation | None = None
    """It replaces `network.activation`."""
    body: BodyName | None = None
    """It replaces `network.body`."""
    body_kwargs: dict[str, Any] | None = None
    """They replace `network.body_kwargs`."""


class CriticSettings(BodySettings):
    batch_norm: bool = False
    """Adds [batch normalisation](networks.md#bodies) to the critic, as CrossQ does."""


class TransformerSettings(Section):
    context: Annotated[Count, Field(le=4096)] = 32
    """The number of earlier steps that each layer attends to."""
    layers: Annotated[Count, Field(le=32)] = 2
    """The number of layers. Together they reach `layers` x `context` steps back."""
    heads: Annotated[Count, Field(le=64)] = 4
    """The number of attention heads, which must divide `network.memory_size`."""


class InitSettings(Section):
    run: Annotated[str, Field(min_length=1)]
    """A run folder, or `hf://OWNER/NAME`. A relative path is tried from the job file's folder and then the working
    one."""
    checkpoint: Annotated[str | int, PlainValidator(lambda given: given if type(given) is int else str(given))] = (
        "final"
    )
    """The checkpoint to use: `final`, `best`, or a step."""
    trust_code: bool = False
    """Lets a run from the Hub [import the code that it names](sharing.md#code)."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"run": str(value)} if isinstance(value, str | int | PathLike) else value


class NetworkSettings(Section):
    hidden: Hidden = (64, 64)
    """The sizes of the hidden layers, in the actor and in each critic."""
    activation: Activation = "tanh"
    """The activation function of those layers."""
    body: BodyName = "mlp"
    """The [kind of those layers](networks.md#bodies): `mlp`, `residual`, or [your own](extending.md#a-body) as
    `module:name`."""
    body_kwargs: Kwargs = Field({})
    """The arguments of your own body."""
    actor: BodySettings = BodySettings()
    """Keys that apply to the actor alone."""
    critic: CriticSettings = CriticSettings()
    """Keys that apply to the critics alone."""
    head: Annotated[str, _built_in_or_own(())] | None = None
    """An [action head of your own](extending.md#an-action-head), as `module:name`."""
    head_kwargs: Kwargs = Field({})
    """The arguments of your own action head."""
    encoder: Annotated[str, _built_in_or_own(ENCODERS)] = "nature"
    """The [CNN for pictures](networks.md#pictures): `nature`, `resnet`, `spatial_softmax` or `flat`. `attention` reads
    rows as [entities](networks.md#entities), and `module:name` is [your own](extending.md#an-encoder)."""
    encoder_kwargs: Kwargs = Field({})
    """The arguments of your own encoder."""
    channels: Annotated[Literal["auto", "first", "last"], AnyCase] = "auto"
    """Whether a picture's channels are its first axis or its last."""
    memory: Annotated[str, _built_in_or_own(MEMORIES), BeforeValidator(lambda given: given or "none")] = "none"
    """A [recurrent core](networks.md#memory): `none`, `lstm`, `gru`, `transformer`, or [your
    own](extending.md#a-recurrent-core) as `module:name`."""
    memory_size: Annotated[Count, Field(le=8192)] = 64
    """The size of the recurrent hidden state, or of a Transformer's layers."""
    transformer: TransformerSettings = TransformerSettings()
    """The shape of `memory: transformer`."""
    memory_kwargs: Kwargs = Field({})
    """The arguments of your own recurrent core."""
    critic_only: Names = ()
    """Keys of the observation that [only the critic sees](networks.md#a-critic-that-sees-more)."""
    central_critic: bool = False
    """With several agents, [the critic sees them all](agents.md#a-central-critic). With `mmd` it is on by default."""
    log_std: Annotated[Real, Field(ge=-20, le=5)] = 0.0
    """The initial log standard deviation of Box actions, except in TD3."""
    init_from: InitSettings | None = None
    """A run whose [weights to start from](networks.md#starting-from-an-earlier-run)."""

    @property
    def actor_body(self) -> Body:
        return self._body("actor", self.actor, batch_norm=False)

    @property
    def critic_body(self) -> Body:
        return self._body("critic", self.critic, self.critic.batch_norm)

    @property
    def own_encoder(self) -> bool:
        return self.encoder not in ENCODERS

    def own(self, part: Literal["encoder", "memory", "head"]) -> OwnModule | None:
        """Gives the user's module for this part, if the job names one."""
        name = getattr(self, part) or ""
        return OwnModule(("network", part), name, getattr(self, f"{part}_kwargs")) if ":" in name else None

    @property
    def own_modules(self) -> list[OwnModule]:
        found = [self.own("encoder"), self.own("memory"), self.actor_body.own, self.critic_body.own, self.own("head")]
        return [module for module in found if module and module.name != DECISION_TRANSFORMER]

    def all_kwargs(self) -> dict[Key, dict[str, Any] | None]:
        """Gives the arguments of the user's modules, by their keys under `network`."""
        found: dict[Key, dict[str, Any] | None] = {
            (key,): getattr(self, key) for key in ("encoder_kwargs", "memory_kwargs", "body_kwargs", "head_kwargs")
        }
        return found | {
            ("actor", "body_kwargs"): self.actor.body_kwargs,
            ("critic", "body_kwargs"): self.critic.body_kwargs,
        }

    def _body(self, side: str, given: BodySettings, batch_norm: bool) -> Body:
        name, key = (given.body, ("network", side, "body")) if given.body else (self.body, ("network", "body"))
        kwargs = self.body_kwargs if given.body_kwargs is None and name == self.body else given.body_kwargs or {}
        hidden = self.hidden if given.hidden is None else given.hidden
        own = OwnModule(key, name, kwargs) if ":" in name else None
        return Body(name, hidden, given.activation or self.activation, batch_norm, own)

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.memory == "transformer" and self.memory_size % self.transformer.heads:
            raise ValueError(f"memory_size must be a multiple of transformer.heads, which is {self.transformer.heads}")
        if self.memory != "transformer" and self.transformer != TransformerSettings():
            raise ValueError("transformer's keys need memory: transformer; any other core takes memory_kwargs")
        takers = {"encoder": self.encoder, "memory": self.memory, "head": self.head or "", "body": self.body}
        if "memory" not in self.model_fields_set:  # The config of the user's algorithm may yet name one.
            del takers["memory"]
        for part, name in takers.items():
            if getattr(self, f"{part}_kwargs") and ":" not in name:
                raise ValueError(f"{part}_kwargs are for a module of your own, given as {part}: module:name")
        for side, given, body in (("actor", self.actor, self.actor_body), ("critic", self.critic, self.critic_body)):
            if given.body_kwargs and not body.own:
                raise ValueError(f"{side}.body_kwargs are for a module of your own, given as body: module:name")
            if body.own and (body.batch_norm or given.hidden is not None or given.activation):
                raise ValueError(f"{body.name} chooses the {side}'s layers itself; give it body_kwargs instead")
            if body.name == "residual" and len(set(body.hidden)) != 1:
                raise ValueError(f"the {side}'s residual blocks need one width; give hidden as, say, [128, 128]")
        return self


@dataclass(frozen=True)
class HeadSettings:
    """How the policy network's outputs become actions. `distributions.py` has a class for each kind."""

    kind: Literal["categorical", "greedy", "gaussian", "mixed", "squashed", "deterministic"]
    actions: int  # options and dimensions, all together
    from_replay: bool = False
    duelling: bool = False
    support: tuple[float, ...] = ()  # the returns that a distributional head gives logits for
    follows: tuple[bool, bool] = (False, False)  # whether the support's low and high ends follow the returns
    layer_norm: bool = False
    sizes: tuple[int, ...] = ()  # mixed: the options of each choice
    quantiles: int = 0  # greedy: of each action's return
    noisy: bool = False  # whether the policy's layers have learned noise on their weights
    q_critic: bool = False  # categorical: whether the critic gives the value of each action, and not of the state

    @property
    def atoms(self) -> int:
        """The number of outputs for each action."""
        return len(self.support) or self.quantiles or 1

    @property
    def width(self) -> int:
        """The number of the network's outputs."""
        return 2 * self.actions if self.kind == "squashed" else (self.actions + self.duelling) * self.atoms

    @property
    def is_deterministic(self) -> bool:
        """Whether its samples differ from its best actions only in order to explore."""
        return self.kind in ("greedy", "deterministic")

    @property
    def has_critic(self) -> bool:
        """Whether its model is an `ActorCritic`, and not a `PolicyModel`."""
        return not self.from_replay and self.kind != "greedy"


_FLAG = TypeAdapter(bool)
_NAMES: TypeAdapter[tuple[str, ...]] = TypeAdapter(Names)


def _flag_or_keys(value: Any) -> bool | tuple[str, ...]:
    with suppress(ValidationError):
        return _FLAG.validate_python(value)
    with suppress(ValidationError):
        return _NAMES.validate_python(list(value) if isinstance(value, list | tuple) else [value]) or False
    raise ValueError("must be true, false, or a list of keys of the observation")


def _flag_or_rule(value: Any) -> bool | str:
    if isinstance(value, str) and (rule := value.strip().lower()) in ("auto", "bounded"):
        return rule
    if not isinstance(value, bool):
        raise ValueError("must be auto, bounded, true or false")
    return value


def _as_data(value: bool | tuple[str, ...]) -> bool | list[str]:
    return value if isinstance(value, bool) else list(value)


class NormalizeSettings(Section):
    observations: Annotated[bool | tuple[str, ...], PlainValidator(_flag_or_keys), PlainSerializer(_as_data)] = True
    """[Standardises Box observations](networks.md#normalising) by their running moments: all of them, or those under
    these keys of a Dict."""
    pixels: bool = False
    """[Standardises each pixel](networks.md#pictures) of a picture too."""
    values: bool = True
    """An on-policy critic learns standardised returns, so the scale of the rewards doesn't matter."""
    rewards: Annotated[bool | Literal["auto", "bounded"], PlainValidator(_flag_or_rule)] = False
    """Divides rewards by the deviation of the discounted running return. An algorithm with a replay has [two more
    rules](replay.md#the-scale-of-the-rewards): `auto`, which is SAC's default, rescales only very large or very small
    rewards, and FlashSAC's `bounded` keeps the returns within ±5."""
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
