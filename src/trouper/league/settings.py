"""The job's `policies` and `league` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trouper.networks.settings import InitSettings
from trouper.settings import AnyCase, Count, Fraction, Kwargs, Names, Section, Whole, can_be_imported

SCRIPTS = {"random": "", "tracker": "trouper.envs.tensor.pong:track"}
_OF_MATCHMAKING = {
    "exploiter_timeout_steps",
    "league_exploiters",
    "main_exploiters",
    "main_share",
    "opponents",
    "self_play",
    "weighting",
}


def _script(name: str) -> str:
    if name not in SCRIPTS and not can_be_imported(name):
        raise ValueError("must be random, tracker (for the built-in Pong), or module:name")
    return name


Script = Annotated[str, AfterValidator(_script)]


class FrozenSettings(InitSettings):
    policy: str | None = None
    """The policy to take from that run. By default it is the one that played this agent, or the run's only one."""
    greedy: bool = False
    """Takes its most likely actions, and doesn't sample."""


class PolicySettings(Section):
    agents: Names = ()
    """The agents that it plays, as names or patterns with `*`; the policy's own name by default. Their spaces must be
    equal, unless it is scripted."""
    frozen: FrozenSettings | None = None
    """An earlier run's policy. It samples its actions as it did in training, in evaluations too, with its own network
    and normalisers. Checkpoints hold a copy."""
    scripted: Script | None = None
    """The script that plays: `module:name`, `random`, or `tracker` for Pong."""
    kwargs: Kwargs = Field({})
    """The script's arguments."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"agents": value} if isinstance(value, str | list | tuple) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.frozen and self.scripted:
            raise ValueError("a policy is frozen or scripted, and not both")
        if self.kwargs and not self.scripted:
            raise ValueError("kwargs are for a scripted policy")
        return self

    @property
    def learns(self) -> bool:
        return not (self.frozen or self.scripted)


def _scheme(given: Any) -> Any:
    return given.strip().lower().replace("-", "_") if isinstance(given, str) else given


class LeagueSettings(Section):
    scheme: Annotated[Literal["self_play", "fictitious", "alphastar"], BeforeValidator(_scheme)] = "self_play"
    """[Who meets whom](leagues.md#schemes). The default is `alphastar` if the job gives a key of matchmaking or of the
    exploiters."""
    average: bool = False
    """Makes the run's result [the average](leagues.md#the-average-policy) of `main`'s policies over the run. Where that
    is possible, it is on in `self_play` if the algorithm is `mmd` or is not named."""
    sides: tuple[Names, ...] = ()
    """Two lists of agents, or of patterns with `*`. By default, the two agents, or two families such as `red_N` and
    `blue_N`."""
    snapshot_every_steps: Count = 100_000
    """The env steps between `main`'s snapshots, and the fewest between an exploiter's. Like `steps`, it counts all
    players' games."""
    exploiter_timeout_steps: Count = 500_000
    """The most env steps between an exploiter's snapshots."""
    pool_size: Annotated[Count, Field(ge=2, le=2000)] = 200
    """The most snapshots in the pool. Beyond that, the snapshot that is closest in time to its player's others is
    dropped, so the pool spans the whole run."""
    opponents: Annotated[Count, Field(le=64)] = 4
    """How many snapshots a player meets at a time. They are drawn anew once it has finished a game for each of its
    envs. Each costs a forward pass a step."""
    score: Annotated[Literal["auto", "wins", "returns"], AnyCase] = "auto"
    """What a game's score is. `auto` changes from `wins` to `returns` once it has seen two sizes of win."""
    main_share: Annotated[Fraction, Field(gt=0)] = 0.6
    """The fraction of the games that `main` plays, where there are exploiters. They split the rest."""
    self_play: Fraction = 0.35
    """The share of `main`'s games against itself."""
    weighting: Annotated[Literal["hard", "even", "capped", "uniform"], AnyCase] = "hard"
    """The matchmaking weight of a snapshot against which `main`'s win rate is x: `hard` is (1-x)², `even` x(1-x), and
    `capped` min(0.5, 1-x)."""
    main_exploiters: Annotated[Whole, Field(le=16)] = 1
    """The number of players that seek `main`'s weaknesses."""
    league_exploiters: Annotated[Whole, Field(le=16)] = 1
    """The number of players that seek the whole pool's weaknesses."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"scheme": value} if isinstance(value, str) else value

    def fitted(self) -> Self:
        """Fills in the defaults that follow from the scheme."""
        league = self.defaulting(scheme="alphastar") if self.model_fields_set & _OF_MATCHMAKING else self
        alone: dict[str, Any] = {"main_exploiters": 0, "league_exploiters": 0}
        by_scheme = {
            "self_play": alone | {"self_play": 1.0},
            "fictitious": alone | {"self_play": 0.0, "weighting": "uniform"},
        }
        return league.defaulting(**by_scheme.get(league.scheme, {}))
