"""The job's schema, composed from each part's own settings."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trouper.algorithms.settings import ALGORITHMS, AlgorithmSettings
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
    name = section.get("name", "ppo")
    return {**section, "name": name.strip().lower() if isinstance(name, str) else name}


class Job(Section):
    """A run's whole description. It takes a job file's keys, as in `Job(env="CartPole-v1", steps=1e5)`."""

    env: EnvSettings
    algorithm: Annotated[AlgorithmSettings, Field(discriminator="name")]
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

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        job = {**value, "algorithm": (algorithm := algorithm_long_form(value.get("algorithm")))}
        if isinstance(rollout := job.get("rollout"), dict) and str(rollout.get("order")).strip().lower() == "arrival":
            job["rollout"] = {"lag": ARRIVAL_LAG, **rollout}
        name = algorithm.get("name") if isinstance(algorithm, dict) else getattr(algorithm, "name", "")
        for section, defaults in ALGORITHMS.get(str(name), ALGORITHMS["ppo"]).section_defaults.items():
            if (given := job.get(section)) is None or isinstance(given, dict):
                job[section] = defaults | (given or {})
        return job


def changed(job: Job, section: str, **keys: Any) -> Job:
    """A copy with these keys of one section replaced, by values that are already of the right type."""
    return job.model_copy(update={section: getattr(job, section).model_copy(update=keys)})
