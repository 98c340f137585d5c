"""The paths among an env's arguments: finding them beside the job file, and again in a copy of the project."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trouper.envs.settings import EnvSettings
from trouper.spec import reach
from trouper.spec.job import Job, changed

Change = Callable[[str], str]


def data_paths(env: EnvSettings) -> list[str]:
    """Those that exist, as absolute paths."""
    found: list[str] = []

    def note(text: str) -> str:
        found.extend([os.path.abspath(text)] * os.path.exists(text))
        return text

    _in_env(env, note)
    return found


def with_absolute_paths(job: Job, folder: Path | None) -> Job:
    """A relative path is tried from the job file's `folder` and then the working one. One found in neither stays."""

    def absolute(text: str) -> str:
        places = () if os.path.isabs(text) else (os.path.join(base, text) for base in (folder or "", ""))
        found = next(filter(os.path.exists, places), None)
        return os.path.abspath(found) + os.sep * text.endswith(os.sep) if found else text

    return _in_job(job, absolute)


def relocated(job: Job, before: Path, now: Path) -> Job:
    """For a run whose folder was at `before`. If its project has come along, the job uses that copy's files."""

    def moved(text: str) -> str:
        there = os.path.normpath(now / os.path.relpath(text, before)) + os.sep * text.endswith(os.sep)
        is_near = os.path.isabs(text) and Path(os.path.commonpath([text, before])) != Path(before.anchor)
        return there if is_near and os.path.exists(there) else text

    folders = tuple(map(moved, job.module_paths))
    modules = {name.partition(":")[0].partition(".")[0] for _, name in reach.imports(job)}
    new = [Path(folder) for folder in folders if folder not in job.module_paths]
    if any((folder / module).is_dir() or (folder / f"{module}.py").is_file() for folder in new for module in modules):
        job = job.model_copy(update={"module_paths": folders})
    return _in_job(job, moved)


def without_folders(job: Job) -> Job:
    """For other machines: each absolute path is made relative to the project, or else cut to its last part."""

    def relative(text: str) -> str:
        home = next((folder for folder in job.module_paths if Path(text).is_relative_to(folder)), os.path.dirname(text))
        return os.path.relpath(text, home) if os.path.isabs(text) and os.path.exists(text) else text

    return _in_job(job, relative)


def _in_job(job: Job, change: Change) -> Job:
    job = job.model_copy(update={"env": _in_env(job.env, change)})
    if isinstance(groups := job.rollout.shards, tuple):
        shards = tuple(group.model_copy(update={"env": group.env and _in_env(group.env, change)}) for group in groups)
        job = changed(job, "rollout", shards=shards)
    if job.evaluation and job.evaluation.env:
        job = changed(job, "evaluation", env=_in_env(job.evaluation.env, change))
    return job


def _in_env(env: Any, change: Change) -> Any:
    """It takes `EnvSettings` or an `EnvOverlay`. A key that was left out stays so."""
    update = {"kwargs": _in_arguments(env.kwargs, "", change)} if env.kwargs else {}
    if env.wrappers:
        update["wrappers"] = tuple(
            wrapper.model_copy(update={"kwargs": _in_arguments(wrapper.kwargs, "", change)}) for wrapper in env.wrappers
        )
    return env.model_copy(update=update)


def _in_arguments(value: Any, name: str, change: Change) -> Any:
    """A bare word, as in `split: test`, is no path even if a folder has that name, unless its key says so."""
    if isinstance(value, dict):
        return {key: _in_arguments(inner, str(key), change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_in_arguments(inner, name, change) for inner in value)
    if not isinstance(value, str) or not value:
        return value
    key_says_so = name in ("data", "root") or reach.is_path((name,), "word")
    return change(value) if key_says_so or (reach.is_path((name,), value) and value.strip("./")) else value
