"""The job's `policies` and `league` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trouper.networks.settings import InitSettings
from trouper.settings import AnyCase, Count, Fraction, Importable, Kwargs, Names, Section, Whole

SCRIPTS = {"random": "", "tracker": "trouper.envs.tensor.pong:track"}


def _script(name: str) -> str:
    if name not in SCRIPTS and (not all(name.partition(":")) or name.startswith("__main__:")):
        raise ValueError(
            "must be random, tracker (for the built-in Pong), or module:name in a module other than the script"
        )
    return name


Script = Annotated[str, Importable, AfterValidator(_script)]


class FrozenSettings(InitSettings):
    policy: str | None = None


class PolicySettings(Section):
    agents: Names = ()  # names, or patterns with *; the policy's own name unless given
    frozen: FrozenSettings | None = None
    scripted: Script | None = None
    kwargs: Kwargs = Field({})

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
    """The defaults of the last four follow the scheme."""

    scheme: Annotated[Literal["self_play", "fictitious", "alphastar"], BeforeValidator(_scheme)] = "alphastar"
    sides: tuple[Names, ...] = ()
    snapshot_every_steps: Count = 100_000
    exploiter_timeout_steps: Count = 500_000
    pool_size: Annotated[Count, Field(ge=2, le=2000)] = 200
    opponents: Annotated[Count, Field(le=64)] = 4
    score: Annotated[Literal["auto", "wins", "returns"], AnyCase] = "auto"
    main_share: Annotated[Fraction, Field(gt=0)] = 0.6
    self_play: Fraction = 0.35
    weighting: Annotated[Literal["hard", "even", "capped", "uniform"], AnyCase] = "hard"
    main_exploiters: Annotated[Whole, Field(le=16)] = 1
    league_exploiters: Annotated[Whole, Field(le=16)] = 1

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"scheme": value} if isinstance(value, str) else value

    def fitted(self) -> Self:
        alone: dict[str, Any] = {"main_exploiters": 0, "league_exploiters": 0}
        by_scheme = {
            "self_play": alone | {"self_play": 1.0},
            "fictitious": alone | {"self_play": 0.0, "weighting": "uniform"},
        }
        return self.defaulting(**by_scheme.get(self.scheme, {}))
