"""`algorithm: auto`, which picks a built-in algorithm for the env's spaces and the number of steps."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trouper.algorithms.configs import ALGORITHMS
from trouper.algorithms.configs.base import AlgorithmConfig
from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.algorithms.configs.on_policy import AutoConfig
from trouper.envs.probe import Purpose
from trouper.envs.settings import TENSOR_SOURCES
from trouper.errors import JobError
from trouper.machine import one_thread
from trouper.spaces import Spaces
from trouper.spec.data_paths import with_absolute_paths
from trouper.spec.job import Job
from trouper.training.configuring import SHIPPED, with_algorithm, with_module_paths
from trouper.training.hardware import Capacity, with_devices
from trouper.training.sources import try_envs

# Up to these many steps, a replay buffer's many updates are worth their time.
_MOST_BOX_STEPS, _MOST_OTHER_STEPS = 1_000_000, 100_000


def with_chosen_algorithm(job: Job, folder: Path | None, purpose: Purpose, capacity: Capacity) -> Job:
    """Gives any job with another algorithm back as it is."""
    if not isinstance(job.algorithm, AutoConfig):
        return job
    if job.dataset:
        return with_algorithm(job, _config(job, "iql"))
    # A simulator of tensors may be slow to build, or allow only one copy, so it isn't tried for nothing.
    has_cheap_steps = job.env.source in TENSOR_SOURCES or job.env.batched
    if job.replay or not (has_cheap_steps or job.league):
        spaces, has_agents = _spaces_of(job, folder, purpose, capacity)
        for config in _off_policy_candidates(job, spaces) if job.replay or not has_agents else ():
            with suppress(JobError):
                _require_fitting(config, job, spaces)
                return with_algorithm(job, config)
    if job.replay:  # It takes the most, so its refusal says what none of them takes.
        return with_algorithm(job, _config(job, "sac"))
    # Without its name, PPO gives way to a league's default.
    return with_algorithm(job, _config(job, "ppo"))


def with_algorithm_of(job: Job, old: Job, with_keys: bool = False) -> Job:
    """A job that starts from an `old` one keeps its algorithm, if that is built in and has what it needs."""
    if not isinstance(job.algorithm, AutoConfig) or old.algorithm.name not in ALGORITHMS or old.algorithm.named_teacher:
        return job
    if isinstance(old.algorithm, OffPolicyConfig) and old.algorithm.only_imitates and not job.dataset:
        return job
    config = old.algorithm if with_keys else ALGORITHMS[old.algorithm.name](name=old.algorithm.name)
    return with_algorithm(job, config.model_copy(update=_given_keys(job)))


def _config(job: Job, name: str) -> AlgorithmConfig:
    return ALGORITHMS[name](**_given_keys(job))


def _given_keys(job: Job) -> dict[str, Any]:
    return {key: getattr(job.algorithm, key) for key in job.algorithm.model_fields_set - {"name"}}


def _spaces_of(job: Job, folder: Path | None, purpose: Purpose, capacity: Capacity) -> tuple[Spaces, bool]:
    """Also says whether the env has several agents."""
    job = with_module_paths(job if folder == SHIPPED else with_absolute_paths(job, folder), folder)
    with one_thread():
        _, sources = try_envs(with_devices(job, capacity), purpose, with_stacks=False)
    sources.release()
    return sources.spaces, bool(sources.own.agents)


def _off_policy_candidates(job: Job, spaces: Spaces) -> Iterator[AlgorithmConfig]:
    """A job with a `replay` section has asked for one of them."""
    most_steps = _MOST_OTHER_STEPS if spaces.action.sizes or spaces.pictures else _MOST_BOX_STEPS
    wants_value_normaliser = job.normalize.values and "values" in job.normalize.model_fields_set
    suits_ppo = job.steps > most_steps or job.network.memory != "none" or wants_value_normaliser
    if job.replay or not suits_ppo:
        yield from (_config(job, name) for name in ("flashsac", "tqc", "dqn", "sac"))


def _require_fitting(config: AlgorithmConfig, job: Job, spaces: Spaces) -> None:
    config.fitted(spaces.action)
    config.defaults_for(job.network, spaces.picture_size)
    config.require_rewards(job.normalize.defaulting(**config.normalize_defaults()), job.replay)
