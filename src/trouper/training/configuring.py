"""Finding a job's modules, and reading its `algorithm` section with the config class of the user's algorithm."""

import inspect
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trouper.algorithms.configs.base import AlgorithmConfig
from trouper.algorithms.configs.on_policy import OwnConfig
from trouper.algorithms.loading import KEY, config_class, find_algorithm
from trouper.envs.faults import refusing_the_job
from trouper.errors import JobError, dotted
from trouper.objects import is_from_caller
from trouper.replay.settings import ReplaySettings
from trouper.spec import reach
from trouper.spec.explain import explain, without_repeats
from trouper.spec.job import Job
from trouper.spec.job_code import code_of

SHIPPED = Path()
"""The folder of a job that came with its code. That is every process's working folder, so its paths stay relative."""

_MOST_ERRORS = 10


def with_module_paths(job: Job, folder: Path | None) -> Job:
    """Lists every folder to find its modules in, if it names any. `folder` holds the job's file."""
    if not job.names_modules:
        return job
    bases = [(folder or Path()) / os.path.expanduser(path) for path in job.module_paths]
    resolved = os.path.normpath if folder == SHIPPED else os.path.abspath
    folders = dict.fromkeys(resolved(path) for path in (*filter(None, [folder]), *bases, Path()))
    return job.model_copy(update={"module_paths": tuple(folders)})


def configured(job: Job, folder: Path | None) -> Job:
    """Gives the job with its algorithm's own config, and that config's defaults for the other sections.

    It imports the user's algorithm, which merely reading a job never does.
    """
    given = job.algorithm
    if not isinstance(given, OwnConfig):
        return job
    code = code_of(with_module_paths(job, folder), ["algorithm"])
    with refusing_the_job(given.name, "load", KEY):
        kind = config_class(find_algorithm(given.name, code))
        if kind is OwnConfig:
            return job
        if key := next((key for key, _ in reach.from_caller(job) if key[0] == "algorithm" and key != KEY), None):
            raise JobError(
                f"{dotted(key)} must be plain data, as a config's keys are; bind an object with partial", key
            )
        config = _validated(kind, given)
    return with_algorithm(job, config)


def with_algorithm(job: Job, config: AlgorithmConfig) -> Job:
    """Gives the job another algorithm, whose defaults for the other sections replace those of the one it had."""
    sections: dict[str, Any] = {}
    before, after = job.algorithm.section_defaults, config.section_defaults
    for name in before | after:
        section = getattr(job, name) or ReplaySettings()  # which is the only one that may be absent
        defaults = type(section).model_validate(after.get(name, {}))
        replaced = before.get(name, {}) | after.get(name, {})
        sections[name] = section.defaulting(**{key: getattr(defaults, key) for key in replaced})
    return job.model_copy(update={"algorithm": config, **sections})


def configured_like(old: Job, job: Job, folder: Path | None) -> Job:
    """Configures the job of a checkpoint with the algorithm of the `job` that goes on from it, and imports no other."""
    if old.algorithm.name != job.algorithm.name and not is_from_caller(old.algorithm.name):
        return old
    algorithm = old.algorithm.model_copy(update={"name": job.algorithm.name})
    return configured(
        job.model_copy(update=dict(old) | {"algorithm": algorithm, "module_paths": job.module_paths}), folder
    )


def _validated(kind: type[AlgorithmConfig], given: OwnConfig) -> AlgorithmConfig:
    keys = {key: value for key, value in given if key in given.model_fields_set or key == "name"}
    try:
        config = kind.model_validate(keys)
    except ValidationError as failure:
        errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        explained = [explain(error, {"algorithm": keys}, kind) for error in errors[:_MOST_ERRORS]]
        raise JobError("\n".join(without_repeats(message for _, message in explained)), explained[0][0]) from None
    # A default that the user has declared is their choice, which none that follows the env may replace.
    own_classes = (own for own in kind.__mro__ if not own.__module__.startswith("trouper."))
    declared = {key for own in own_classes for key in inspect.get_annotations(own)}
    config.model_fields_set.update(declared & kind.model_fields.keys())
    return config
