"""The job's schema, composed from each part's own settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, model_validator

from trouper.algorithms.settings import KINDS, OWN, AlgorithmSettings, kind_of
from trouper.envs.settings import EnvSettings
from trouper.networks.settings import NetworkSettings, NormalizeSettings
from trouper.replay.settings import ReplaySettings
from trouper.settings import AnyCase, Count, CountOrAuto, Positive, Real, Section, Switch, Whole, WholeOrAuto

ARRIVAL_LAG = 16


def _as_keys(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, bool) or (isinstance(value, list | tuple) and all(isinstance(k, str) for k in value)):
        return value
    raise ValueError("must be true, false, or a list of keys of the env's info")


class RolloutSettings(Section):
    """`Job` fills in the sizes and the lag, whose defaults depend on the algorithm."""

    shards: CountOrAuto = 4
    envs_per_shard: Annotated[Count, Field(le=2**20)]
    length: Annotated[Count, Field(le=2**20)]
    lag: Annotated[Whole, Field(le=256)]
    order: Annotated[Literal["fixed", "arrival"], AnyCase] = "fixed"
    timeout_s: Annotated[Positive, Field(le=1e6)] = 300.0


class StopSettings(Section):
    mean_return: Real | None = None
    minutes: Positive | None = None


class EvaluationSettings(Section):
    every_steps: Count = 100_000
    episodes: Annotated[Count, Field(le=10**6)] = 20
    deterministic: bool = True
    max_length: Count = 30_000


class TrackingSettings(Section):
    tensorboard: bool = True
    info: Annotated[bool | tuple[str, ...], BeforeValidator(_as_keys)] = False


class CheckpointSettings(Section):
    every_steps: Count = 100_000
    keep: Count = 3


class ResourceSettings(Section):
    actors: WholeOrAuto = "auto"
    learners: Literal[1] = 1
    device: Annotated[Literal["auto", "cpu"], AnyCase] = "auto"
    threads: CountOrAuto = 1


def algorithm_long_form(value: Any) -> Any:
    """`algorithm: PPO`, and a section with no name, as {"name": "ppo", ...}."""
    section = {"name": value} if isinstance(value, str) else {} if value is None else value
    if not isinstance(section, dict):
        return section
    if isinstance(name := section.get("name", "ppo"), str):
        name = name.strip() if ":" in name else name.strip().lower()
    return {**section, "name": name}


class Job(Section):
    """A run's whole description. It takes a job file's keys, as in `Job(env="CartPole-v1", steps=1e5)`."""

    env: EnvSettings
    algorithm: AlgorithmSettings
    steps: Count = 1_000_000
    stop: StopSettings = StopSettings()
    seed: Whole = 0
    network: NetworkSettings = NetworkSettings()
    normalize: NormalizeSettings = NormalizeSettings()
    rollout: RolloutSettings
    replay: ReplaySettings | None = None
    evaluation: Annotated[EvaluationSettings | None, Switch] = None
    tracking: TrackingSettings = TrackingSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    resources: ResourceSettings = ResourceSettings()
    module_paths: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _with_the_algorithms_defaults(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(value, dict):
            return validate(value)
        data = {**value, "algorithm": (algorithm := algorithm_long_form(value.get("algorithm")))}
        if isinstance(rollout := data.get("rollout"), dict) and str(rollout.get("order")).strip().lower() == "arrival":
            data["rollout"] = {"lag": ARRIVAL_LAG, **rollout}
        sections = KINDS.get(kind_of(algorithm) or "", KINDS["ppo"]).section_defaults
        given = {name: data.get(name) or {} for name in sections if isinstance(data.get(name), dict | None)}
        job = validate(data | {name: sections[name] | keys for name, keys in given.items()})
        for name, keys in given.items():  # They stay defaults, which later ones may replace.
            getattr(job, name).model_fields_set.intersection_update(keys)
        return job

    @property
    def has_own_learner_code(self) -> bool:
        return self.network.own_encoder or kind_of(self.algorithm) == OWN

    @property
    def names_modules(self) -> bool:
        wrappers = (wrapper.name for wrapper in self.env.wrappers)
        return bool(self.env.module) or self.has_own_learner_code or any(":" in name for name in wrappers)


def changed(job: Job, section: str, **keys: Any) -> Job:
    """A copy with these keys of one section replaced, by values that are already of the right type."""
    return job.model_copy(update={section: getattr(job, section).model_copy(update=keys)})
