"""`algorithm: auto`, which picks a built-in algorithm for the env's spaces and the number of steps."""

import logging
from pathlib import Path
from typing import Any

from trouper.actions import Ranges
from trouper.algorithms.configs import ALGORITHMS
from trouper.algorithms.configs.base import AlgorithmConfig
from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.algorithms.configs.on_policy import AutoConfig
from trouper.envs.probe import Purpose
from trouper.errors import JobError
from trouper.machine import one_thread
from trouper.spaces import Spaces
from trouper.spec.job import Job
from trouper.training.configuring import with_algorithm, with_module_paths
from trouper.training.hardware import Capacity, with_devices
from trouper.training.resolving import fitted_algorithm, with_normalize_defaults
from trouper.training.sources import try_envs

log = logging.getLogger(__name__)

# Up to these many steps, a replay buffer's many updates are worth their time.
_MOST_BOX_STEPS, _MOST_OTHER_STEPS = 1_000_000, 100_000
_WITH_REPLAY = ("flashsac", "tqc", "dqn", "sac")  # with the best first


def with_chosen_algorithm(job: Job, folder: Path | None, purpose: Purpose, capacity: Capacity) -> Job:
    """Gives any job with another algorithm back as it is."""
    if not isinstance(job.algorithm, AutoConfig):
        return job
    if job.dataset:
        return with_algorithm(job, _config(job, "iql"))
    # A simulator of tensors may be slow to build, or allow only one copy, so it isn't tried for nothing.
    has_cheap_steps = job.env.may_give_tensors
    if job.replay or not (has_cheap_steps or job.league):
        spaces, has_agents = _spaces_of(with_module_paths(job, folder), purpose, capacity)
        if (job.replay or not has_agents) and (config := _first_fitting(job, spaces)):
            return with_algorithm(job, config)
    if job.replay:  # SAC trains more jobs than the others, so its refusal is the one to show.
        return with_algorithm(job, _config(job, "sac"))
    # This config's name counts as a default, so a league may still replace it with its own algorithm.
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


def _spaces_of(job: Job, purpose: Purpose, capacity: Capacity) -> tuple[Spaces, bool]:
    """Also says whether the env has several agents."""
    with one_thread():
        _, sources = try_envs(with_devices(job, capacity), purpose, with_stacks=False)
    sources.release()
    return sources.spaces, bool(sources.own.agents)


def _first_fitting(job: Job, spaces: Spaces) -> AlgorithmConfig | None:
    """Gives an algorithm with a replay, or None for PPO. A job with a `replay` section has asked for the former."""
    most_steps = _MOST_OTHER_STEPS if spaces.action.sizes or spaces.pictures else _MOST_BOX_STEPS
    wants_value_normaliser = job.normalize.values and "values" in job.normalize.model_fields_set
    if not job.replay and (job.steps > most_steps or job.network.memory != "none" or wants_value_normaliser):
        return None
    for name in _WITH_REPLAY:
        config = _config(job, name)
        try:
            fitted_algorithm(with_normalize_defaults(with_algorithm(job, config)), [spaces])
        except JobError as refusal:
            if name == _WITH_REPLAY[0] and isinstance(spaces.action, Ranges):
                log.warning(f"algorithm: auto can't take its first choice for Box actions, because {refusal}")
        else:
            return config
    return None
