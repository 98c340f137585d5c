"""Trying each of a job's envs, and settling what depends on their kind."""

from dataclasses import dataclass
from itertools import accumulate

from trouper.devices.settings import usable_gpus
from trouper.envs.playing import Place
from trouper.envs.probe import Findings, Purpose, probe
from trouper.envs.probing_apart import probe_apart
from trouper.envs.quirks import GIVES_MASKS
from trouper.envs.settings import TENSOR_SOURCES, EnvSettings
from trouper.envs.source import EVALUATION, EnvSource
from trouper.envs.watchdog import SECONDS_TO_BUILD, watchdog
from trouper.errors import JobError, Key
from trouper.spaces import Spaces
from trouper.spec.job import Job, ShardGroup, changed
from trouper.spec.job_code import FOR_ENVS, code_of
from trouper.training.hardware import device_settings

_CRITICS_GROUPS = {"policy": "critic", "actor": "critic", "state": "privileged_state"}  # Isaac Lab, mjlab, Playground
_ROUNDS_BETWEEN_PAUSES = 100


@dataclass(frozen=True)
class Tried:
    source: EnvSource
    key: Key  # where the job names it
    findings: Findings


@dataclass(frozen=True)
class Sources:
    own: EnvSource  # of the job's `env`
    evaluated: EnvSource  # the same, unless there is an `evaluation.env`
    evaluated_size: int  # of a shard of it
    by_shard: tuple[EnvSource, ...]
    tried: tuple[Tried, ...]

    @property
    def distinct(self) -> list[EnvSource]:
        return [tried.source for tried in self.tried]

    @property
    def findings(self) -> Findings:
        """On the job's own env."""
        return next(tried.findings for tried in self.tried if tried.source is self.own)

    @property
    def spaces(self) -> Spaces:
        """The job's own env's, with a mask if any of the envs gives one."""
        own = self.findings.spaces
        masks = [leaf for tried in self.tried for leaf in tried.findings.spaces.leaves if leaf.in_info]
        return own.with_leaves((*own.without_info_mask().leaves, *masks[:1]))

    def release(self) -> None:
        for source in self.distinct:
            source.release()


def try_envs(job: Job, purpose: Purpose, with_stacks: bool) -> tuple[Job, Sources]:
    """Takes a job whose devices are resolved."""
    if job.env.source in TENSOR_SOURCES and "shards" not in job.rollout.model_fields_set:
        envs = job.rollout.sizes  # A tensor env steps many as quickly as few, so they make one shard.
        job = job.model_copy(update={"rollout": job.rollout.defaulting(shards=1, envs_per_shard=sum(envs))})
    if isinstance(shards := job.rollout.shards, tuple):
        shards = tuple(group.model_copy(update={"env": group.env and group.env.acting_as(job.env)}) for group in shards)
        job = changed(job, "rollout", shards=shards)
    code, groups = code_of(job, FOR_ENVS), job.rollout.groups
    tried: dict[tuple[str, str], Tried] = {}

    def source_for(env: EnvSettings, group: ShardGroup, shard: int, key: Key) -> EnvSource:
        if (alike := (repr(env.model_dump()), group.device)) not in tried:
            source = EnvSource(env, code, job.rollout.sizes)
            place = Place(group.envs or 1, job.seed, EVALUATION if purpose == "score" else shard)
            tried[alike] = Tried(source, key, _try(job, source, group, place, purpose, with_stacks, key))
        return tried[alike].source

    def unused_by_shards(env: EnvSettings, key: Key) -> tuple[EnvSource, int]:
        like = next((group for group in groups if (group.env or job.env) == env), None)
        group = like or next(
            (g for g in groups if not g.env), ShardGroup(envs=job.rollout.envs_per_shard, device="cpu")
        )
        return source_for(env, group, EVALUATION, key), group.envs or 1

    firsts = accumulate((group.count for group in groups), initial=0)
    by_group = [
        source_for(group.env or job.env, group, shard, ("rollout", "shards", i, "env") if group.env else ("env",))
        for i, (group, shard) in enumerate(zip(groups, firsts, strict=False))
    ]
    own, _ = unused_by_shards(job.env, ("env",))
    evaluated, size = unused_by_shards(job.evaluated_env, ("evaluation", "env"))
    if own.tensors:
        job = job.model_copy(update={"rollout": job.rollout.defaulting(shards=1)})
    by_shard = tuple(
        source for source, group in zip(by_group, job.rollout.groups, strict=False) for _ in range(group.count)
    )
    sources = Sources(own, evaluated, size, by_shard, tuple(tried.values()))
    for source in sources.distinct:
        source.shard_sizes = job.rollout.sizes
        source.known_quirks |= {GIVES_MASKS} if sources.spaces.has_mask_in_info else set()
    _require_one_policy(sources)
    job = _for_tensor_envs(job, sources.findings.spaces) if any(source.tensors for source in by_shard) else job
    return job, sources


def _try(
    job: Job, source: EnvSource, group: ShardGroup, place: Place, purpose: Purpose, with_stacks: bool, key: Key
) -> Findings:
    """A group's `auto` is the learner's device for a tensor env, and otherwise the CPU."""
    wanted = job.resources.device if group.device == "auto" else group.device
    if wanted == "cuda" and source.builder.batched and usable_gpus():  # The runner's node may have none.
        source.builder.device = device_settings(job, wanted)
    seconds = job.rollout.timeout_s + SECONDS_TO_BUILD
    try:
        if purpose == "elsewhere" and source.settings.batched and job.resources.actors != 0:
            findings = probe_apart(source, place, with_stacks, seconds)
        else:
            with watchdog(seconds):
                findings = probe(source, place, purpose, with_stacks)
    except JobError as error:
        error.key = (*key, *error.key[1:]) if error.key[:1] == ("env",) else error.key
        raise
    source.builder.device = device_settings(job, wanted if source.tensors else group.device)
    return findings


def _require_one_policy(sources: Sources) -> None:
    own = sources.own
    for tried in sources.tried:
        agents = [each.agents and each.agents.declared() for each in (tried.source, own)]
        difference = _difference(tried.findings.spaces, sources.findings.spaces)
        if difference := difference or "their agents differ" * (agents[0] != agents[1]):
            names = f"{tried.source.settings.name} and {own.settings.name}"
            raise JobError(f"one policy can't serve both {names}: {difference}", tried.key)


def _difference(first: Spaces, second: Spaces) -> str:
    if first.action.model_dump() != second.action.model_dump():
        return f"their actions are {first.action!r:.200} and {second.action!r:.200}"
    if first.declared() == second.declared():
        return ""
    shown = (", ".join(f"{x.name} ({x.kind}, {x.dtype}, {x.shape})" for x in each.leaves) for each in (first, second))
    return f"their observations are {' and '.join(shown)}"


def _for_tensor_envs(job: Job, spaces: Spaces) -> Job:
    """A round may be longer than the usual time between checkpoints, and over in milliseconds."""
    keys, steps = {leaf.path[:1] for leaf in spaces.inputs}, sum(job.rollout.sizes) * job.rollout.length
    hidden = tuple(sorted({critic for policy, critic in _CRITICS_GROUPS.items() if {(policy,), (critic,)} <= keys}))
    update = {"network": job.network.defaulting(critic_only=hidden)} if hidden else {}
    for name in ("checkpoint", "evaluation"):
        if section := getattr(job, name):
            update[name] = section.defaulting(every_steps=max(section.every_steps, _ROUNDS_BETWEEN_PAUSES * steps))
    return job.model_copy(update=update)


def with_findings(job: Job, sources: Sources) -> Job:
    """Writes down the version that each bare id stands for today, and which envs were found to need isolation."""

    def resolved(env: EnvSettings, source: EnvSource) -> EnvSettings:
        return env.model_copy(update={"id": source.builder.versioned_id, "isolated": source.isolated or env.isolated})

    if isinstance(job.rollout.shards, tuple):
        firsts = accumulate((group.count for group in job.rollout.groups), initial=0)
        pairs = zip(job.rollout.groups, firsts, strict=False)
        shards = tuple(g.model_copy(update={"env": g.env and resolved(g.env, sources.by_shard[i])}) for g, i in pairs)
        job = changed(job, "rollout", shards=shards)
    if job.evaluation and job.evaluation.env and sources.evaluated.isolated:
        job = changed(job, "evaluation", env=job.evaluation.env.model_copy(update={"isolated": True}))
    return job.model_copy(update={"env": resolved(job.env, sources.own)})
