"""Resolving a job's `dataset`."""

import logging
from contextlib import suppress
from pathlib import Path

from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.datasets.reading import KEY, Dataset, locate
from trouper.datasets.split import DatasetSplit
from trouper.envs.registry import find_registration
from trouper.envs.settings import EnvSettings
from trouper.errors import JobError
from trouper.spaces import Spaces
from trouper.spec import reach
from trouper.spec.job import Job, changed

log = logging.getLogger(__name__)

_NOT_THE_TASK = ("render_mode",)


def is_online(job: Job) -> bool:
    """Whether it steps its env."""
    online = job.dataset.online if job.dataset else True
    if online == "auto":
        return not isinstance(job.algorithm, OffPolicyConfig) or job.algorithm.online_by_default
    return online


def require_a_real_env(job: Job) -> None:
    if job.env.source == "minari":
        raise JobError(
            f"the dataset {job.env.name} gives only its env's spaces; name an env to play, as in env=Hopper-v5",
            ("env",),
        )


def with_dataset(job: Job, folder: Path | None) -> Job:
    """Finds the datasets, and the env where the job names none. Call it before the env is tried."""
    if not job.dataset:
        require_a_real_env(job)
        return job
    if not isinstance(job.algorithm, OffPolicyConfig):
        raise JobError(
            f"{job.algorithm.name} can't learn from a dataset; use bc, iql or another off-policy algorithm", KEY
        )
    imitates = job.algorithm.only_imitates
    names, online = tuple(locate(name, folder) for name in job.dataset.names), is_online(job)
    if empty := next((name for name in names if not any(Dataset(name).lengths)), None):
        raise JobError(f"the dataset {empty} holds no steps", KEY)
    job = changed(job, "dataset", names=names, online=online)
    if job.env.source == "minari":
        job = _with_recorded_env(job, Dataset(locate(job.env.name, folder)))
    assert job.replay
    played = "which the dataset doesn't name; name it, as in env=Hopper-v5"
    for key, wrong, why in (
        (("dataset", "online"), online and imitates, f"would have {job.algorithm.name} copy itself; use iql"),
        (("dataset", "online"), online and job.env.source == "minari", f"needs the real env, {played}"),
        (("evaluation",), job.evaluation and job.env.source == "minari", f"needs the real env, {played}"),
        (
            ("stop", "mean_return"),
            job.stop.mean_return is not None and not online,
            "needs training episodes; remove it",
        ),
        (("rollout", "order"), job.rollout.order != "fixed", "must be fixed, so that all of it is read first"),
        (("replay", "save"), not job.replay.save, "must be true, since a resume finds the dataset there"),
        (("replay", "on_device"), job.replay.on_device is True, "must be false"),
    ):
        if wrong:
            raise JobError(f"with this dataset, {'.'.join(key)} {why}", key)
    job = job.model_copy(update={"algorithm": job.algorithm.defaulting(warmup_steps=0)})
    return changed(job, "replay", on_device=False)


def _with_recorded_env(job: Job, dataset: Dataset) -> Job:
    """Only one that is registered here, and whose arguments name no code or file. A dataset may be a stranger's."""
    spec, limits = dataset.env_spec, job.env.model_dump(include={"action_bounds", "action_clip"})
    with suppress(JobError, LookupError, ValueError, TypeError, AttributeError):
        own = find_registration(spec["id"])
        kwargs = {k: v for k, v in spec["kwargs"].items() if k not in _NOT_THE_TASK and own.kwargs.get(k, ...) != v}
        if spec["max_episode_steps"] not in (None, own.max_episode_steps):
            kwargs["max_episode_steps"] = spec["max_episode_steps"]
        found = job.model_copy(update={"env": EnvSettings(id=own.id, kwargs=kwargs, **limits)})
        named = (key for key, _ in (*reach.imports(found), *reach.paths(found)) if key[0] == "env")
        plain = spec["entry_point"] == own.entry_point and not spec.get("additional_wrappers")
        if plain and not any(named) and "ale_py" not in str(own.entry_point):  # We would preprocess its screens.
            return found
    return changed(job, "env", id=dataset.name)


def split_dataset(job: Job, spaces: Spaces) -> DatasetSplit | None:
    """It reads an episode of each dataset, so that one of another env is refused now."""
    if not job.dataset:
        return None
    datasets = [Dataset(name) for name in job.dataset.names]
    for dataset in datasets:
        first = dataset.episode(next(index for index, steps in enumerate(dataset.lengths) if steps), spaces)
        if first.clipped:
            log.warning(
                f"{first.clipped:.0%} of the first episode's actions in {dataset.name} lie outside the env's bounds, "
                "and are clipped to them; check that it is a dataset of this env"
            )
    return DatasetSplit.among(datasets, sum(job.rollout.sizes), spaces.observation_bytes, bool(job.dataset.online))
