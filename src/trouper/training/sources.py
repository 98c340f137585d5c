"""Trying each of a job's envs, and settling what depends on their kind."""

from dataclasses import dataclass
from itertools import accumulate

from trouper.devices.settings import usable_gpus
from trouper.envs.probe import Purpose, probe
from trouper.envs.settings import TENSOR_SOURCES, EnvSettings
from trouper.envs.source import EnvSource
from trouper.envs.watchdog import SECONDS_TO_BUILD, watchdog
from trouper.errors import JobError, Key
from trouper.spaces import Spaces, Stacks
from trouper.spec.job import Job, ShardGroup, changed
from trouper.training.hardware import device_settings
from trouper.user_code import UserCode

_CRITICS_GROUPS = {"policy": "critic", "state": "privileged_state"}  # Isaac Lab's and MuJoCo Playground's
_ROUNDS_BETWEEN_PAUSES = 100


@dataclass(frozen=True)
class Sources:
    own: EnvSource  # of the job's `env`, which evaluation plays
    own_size: int
    by_shard: tuple[EnvSource, ...]

    @property
    def distinct(self) -> list[EnvSource]:
        return list(dict.fromkeys((*self.by_shard, self.own)))

    def release(self) -> None:
        for source in self.distinct:
            source.release()


def try_envs(job: Job, purpose: Purpose, with_stacks: bool) -> tuple[Job, Sources, Spaces, Stacks]:
    """Takes a job whose devices are resolved."""
    if job.env.source in TENSOR_SOURCES and "shards" not in job.rollout.model_fields_set:
        envs = job.rollout.sizes  # A tensor env steps many as quickly as few, so they make one shard.
        job = job.model_copy(update={"rollout": job.rollout.defaulting(shards=1, envs_per_shard=sum(envs))})
    if isinstance(shards := job.rollout.shards, tuple):
        shards = tuple(group.model_copy(update={"env": group.env and group.env.acting_as(job.env)}) for group in shards)
        job = changed(job, "rollout", shards=shards)
    code, groups = UserCode(job.module_paths), job.rollout.groups
    if all(group.env not in (None, job.env) for group in groups):
        groups += (ShardGroup(envs=job.rollout.envs_per_shard, device="cpu"),)  # only to be evaluated
    tried: list[tuple[EnvSettings, str, EnvSource]] = []
    sources, findings = [], []
    for index, (group, shard) in enumerate(zip(groups, accumulate((g.count for g in groups), initial=0), strict=False)):
        env, key = group.env or job.env, ("rollout", "shards", index, "env") if group.env else ("env",)
        source = next((found for *alike, found in tried if alike == [env, group.device]), None)
        if source is None:
            tried.append((env, group.device, source := EnvSource(env, code)))
            findings.append((source, key, *_try(job, source, group, shard, purpose, with_stacks, key)))
        sources.append(source)
    own, own_size = next((s, g.envs or 1) for s, g in zip(sources, groups, strict=True) if s.settings == job.env)
    spaces, stacks = next(found[2:] for found in findings if found[0] is own)
    for source, key, other, _ in findings:
        agents = [each.agents and each.agents.model_dump() for each in (source, own)]
        if difference := _difference(other, spaces) or "their agents differ" * (agents[0] != agents[1]):
            raise JobError(f"one policy can't serve both {source.settings.name} and {job.env.name}: {difference}", key)
    if own.tensors:
        job = job.model_copy(update={"rollout": job.rollout.defaulting(shards=1)})
    by_shard = tuple(
        source for source, group in zip(sources, job.rollout.groups, strict=False) for _ in range(group.count)
    )
    job = _for_tensor_envs(job, spaces) if any(source.tensors for source in by_shard) else job
    return job, Sources(own, own_size, by_shard), spaces, stacks


def _try(
    job: Job, source: EnvSource, group: ShardGroup, shard: int, purpose: Purpose, with_stacks: bool, key: Key
) -> tuple[Spaces, Stacks]:
    """A group's `auto` is the learner's device for a tensor env, and otherwise the CPU."""
    wanted = job.resources.device if group.device == "auto" else group.device
    if wanted == "cuda" and source.batched and usable_gpus():  # The runner's node may have none.
        source.device = device_settings(job, wanted)
    try:
        with watchdog(job.rollout.timeout_s + SECONDS_TO_BUILD):
            findings = probe(source, group.envs or 1, job.seed, shard, purpose, with_stacks)
    except JobError as error:
        error.key = (*key, *error.key[1:]) if error.key[:1] == ("env",) else error.key
        raise
    source.device = device_settings(job, wanted if source.tensors else group.device)
    return findings


def _difference(first: Spaces, second: Spaces) -> str:
    if first.action.model_dump() != second.action.model_dump():
        return f"their actions are {first.action!r:.200} and {second.action!r:.200}"
    if [leaf.model_dump() for leaf in first.leaves] == [leaf.model_dump() for leaf in second.leaves]:
        return ""
    shown = (", ".join(f"{x.name} ({x.kind}, {x.dtype}, {x.shape})" for x in each.leaves) for each in (first, second))
    return f"their observations are {' and '.join(shown)}"


def _for_tensor_envs(job: Job, spaces: Spaces) -> Job:
    """A round may be longer than the usual time between checkpoints, and over in milliseconds."""
    keys, steps = {leaf.path[:1] for leaf in spaces.inputs}, sum(job.rollout.sizes) * job.rollout.length
    hidden = tuple(critic for policy, critic in _CRITICS_GROUPS.items() if {(policy,), (critic,)} <= keys)
    update = {"network": job.network.defaulting(critic_only=hidden)} if hidden else {}
    for name in ("checkpoint", "evaluation"):
        if section := getattr(job, name):
            update[name] = section.defaulting(every_steps=max(section.every_steps, _ROUNDS_BETWEEN_PAUSES * steps))
    return job.model_copy(update=update)


def with_versions(job: Job, sources: Sources) -> Job:
    """Writes down the version that each bare id stands for today."""

    def versioned(env: EnvSettings) -> EnvSettings:
        source = next(source for source in sources.distinct if source.settings == env)
        return env.model_copy(update={"id": source.versioned_id})

    if isinstance(shards := job.rollout.shards, tuple):
        shards = tuple(g.model_copy(update={"env": g.env and versioned(g.env)}) for g in job.rollout.groups)
        job = changed(job, "rollout", shards=shards)
    return job.model_copy(update={"env": versioned(job.env)})
