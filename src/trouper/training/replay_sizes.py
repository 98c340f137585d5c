"""Fitting the replay to a job, and refusing one that could make no progress."""

import logging
import math
from collections.abc import Sequence

from trouper.actions import Action
from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.datasets.split import DatasetSplit
from trouper.envs.source import EnvSource
from trouper.errors import JobError
from trouper.replay.layout import Layout
from trouper.replay.rate_limiter import RateLimiter
from trouper.replay.settings import ReplaySettings
from trouper.spec.job import Job

log = logging.getLogger(__name__)

_MOST_DEFAULT_BYTES = 4 * 2**30
_LEAST_ROUNDS_HELD, _SHORT_LENGTH = 4, 25
_MOST_ENVS_AT_FULL_PACE = 64  # More tensor envs share the updates that so many would get.
_LEAST_UPDATES_BETWEEN_SAVES = 100_000  # Many envs refill a replay in a few rounds, and then a save writes all of it.


def fit_replay(
    job: Job,
    algorithm: OffPolicyConfig,
    action: Action,
    layouts: Sequence[Layout],
    sources: Sequence[EnvSource],
    dataset: DatasetSplit | None,
) -> Job:
    """A default gives way to the rest of the job. A number that the user chose doesn't."""
    has_tensor_envs, has_agents = any(own.tensors for own in sources), any(own.agents for own in sources)
    all_on_gpu = all(own.tensors and own.on_gpu for own in sources)
    replay = _fit_place(job, _fit_samples(job, algorithm, action), all_on_gpu, has_agents)
    job = _fit_length(job, replay, layouts[0])
    replay = _fit_storage(job, replay, algorithm.batch_size, layouts, dataset)
    usual = ReplaySettings()
    if not replay.prioritized and (replay.alpha, replay.beta) != (usual.alpha, usual.beta):
        log.warning("replay.alpha and replay.beta have no effect without replay.prioritized: true")
    if len(job.rollout.sizes) == 1 and algorithm.epsilon_power(1, 2) != 1:
        log.warning("algorithm.epsilon_spread has no effect with one env shard; raise rollout.shards")
    if has_tensor_envs and (envs := sum(job.rollout.sizes)) > _MOST_ENVS_AT_FULL_PACE:
        algorithm = algorithm.defaulting(updates_per_step=algorithm.updates_per_step * _MOST_ENVS_AT_FULL_PACE / envs)
    algorithm, checkpoint = _fit_pace(job, algorithm, replay), job.checkpoint
    if replay.on_device and replay.save and has_tensor_envs:
        steps = math.ceil(_LEAST_UPDATES_BETWEEN_SAVES / algorithm.updates_per_step)
        checkpoint = checkpoint.defaulting(every_steps=max(checkpoint.every_steps, steps))
    return job.model_copy(update={"replay": replay, "algorithm": algorithm, "checkpoint": checkpoint})


def _fit_samples(job: Job, algorithm: OffPolicyConfig, action: Action) -> ReplaySettings:
    """Settles what one sample is: a transition, one with a goal from hindsight, or a sequence."""
    replay, is_recurrent = job.replay or ReplaySettings(), job.network.memory != "none"
    replay = replay.defaulting(n_step=1 if replay.hindsight else algorithm.default_n_step(action))
    if replay.hindsight and (is_recurrent or replay.n_step > 1):
        message = (
            "replay.hindsight changes the goals of single steps, so it needs replay.n_step: 1, and no network.memory"
        )
        raise JobError(message, ("replay", "hindsight"))
    if replay.hindsight and job.normalize.reward_clip:
        message = "replay.hindsight can't replace the goal's part of a clipped reward; remove normalize.reward_clip"
        raise JobError(message, ("normalize", "reward_clip"))
    if not is_recurrent:
        if key := next((key for key in ("sequence_length", "burn_in") if getattr(replay, key) is not None), None):
            raise JobError(f"replay.{key} is for a recurrent policy; set network.memory, or remove it", ("replay", key))
        return replay
    return algorithm.fitted_sequences(replay, job.network)


def _fit_place(job: Job, replay: ReplaySettings, all_on_gpu: bool, has_agents: bool) -> ReplaySettings:
    if has_agents or replay.hindsight or replay.sequence_length:
        if replay.on_device is True:
            holds = "the steps of one agent only" if has_agents else "neither hindsight's episodes nor sequences"
            raise JobError(f"replay.on_device holds {holds}; turn it off", ("replay", "on_device"))
        return replay.model_copy(update={"on_device": False})
    single = job.resources.learners == 1 and replay.shards == 1
    if replay.on_device == "auto":
        return replay.model_copy(update={"on_device": single and all_on_gpu and job.resources.device == "cuda"})
    if replay.on_device and not single:
        message = "replay.on_device needs replay.shards and resources.learners to be 1; change those, or turn it off"
        raise JobError(message, ("replay", "on_device"))
    return replay


def _fit_length(job: Job, replay: ReplaySettings, layout: Layout) -> Job:
    """A small replay gets shorter rounds by default, so that one round doesn't replace most of it."""
    fitting = replay.capacity // (_LEAST_ROUNDS_HELD * sum(job.rollout.sizes)) - 2 * layout.stacks.depth
    length = min(job.rollout.length, max(_SHORT_LENGTH, fitting))
    return job.model_copy(update={"rollout": job.rollout.defaulting(length=length)})


def _fit_storage(
    job: Job, replay: ReplaySettings, batch_size: int, layouts: Sequence[Layout], dataset: DatasetSplit | None
) -> ReplaySettings:
    envs, depth = sum(job.rollout.sizes), layouts[0].stacks.depth
    row_bytes = sum(own.device_row_bytes if replay.on_device else own.seats * own.row_bytes for own in layouts)
    least = envs * (job.rollout.length + 2 * depth)
    recorded = dataset.rows(depth) if dataset else 0
    usual = min(replay.capacity, _MOST_DEFAULT_BYTES // row_bytes) if not dataset or dataset.online else batch_size
    replay = replay.defaulting(capacity=max(least, recorded + usual))
    if replay.capacity < recorded:
        message = f"replay.capacity is {replay.capacity:,}, and the dataset needs {recorded:,}; raise it, or remove it"
        raise JobError(message, ("replay", "capacity"))
    if replay.capacity < least:
        raise JobError(
            f"replay.capacity is {replay.capacity:,}, so a round of {envs * job.rollout.length:,} steps would "
            f"overwrite itself; raise it to {least:,} or more, or shrink the rollout",
            ("replay", "capacity"),
        )
    if replay.shards > envs:
        log.warning(f"using {envs} of {replay.shards} replay shards, because an env's steps are stored together")
    return replay.model_copy(update={"shards": min(replay.shards, envs)})


def _fit_pace(job: Job, algorithm: OffPolicyConfig, replay: ReplaySettings) -> OffPolicyConfig:
    algorithm = algorithm.defaulting(
        warmup_steps=min(algorithm.warmup_steps, job.steps // 2, replay.capacity),
        batch_size=min(algorithm.batch_size, replay.capacity),
    )
    for key in ("warmup_steps", "batch_size"):
        if (wanted := getattr(algorithm, key)) > replay.capacity:
            raise JobError(
                f"algorithm.{key} is {wanted:,}, but replay.capacity holds only {replay.capacity:,} steps; "
                "lower the first or raise the second",
                ("algorithm", key),
            )
    if algorithm.batch_size < job.resources.learners:
        message = f"algorithm.batch_size must give each of the {job.resources.learners} learners a sample; raise it"
        raise JobError(message, ("algorithm", "batch_size"))
    if not RateLimiter(algorithm.warmup_steps, algorithm.updates_per_step).owed(job.steps):
        key = "warmup_steps" if algorithm.warmup_steps >= job.steps else "updates_per_step"
        raise JobError(
            f"the run would end before its first update: it has {job.steps:,} steps, algorithm.warmup_steps is "
            f"{algorithm.warmup_steps:,} and algorithm.updates_per_step is {algorithm.updates_per_step:g}; "
            f"raise steps, or change {key}",
            ("algorithm", key),
        )
    return algorithm
