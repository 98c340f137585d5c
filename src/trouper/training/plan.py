"""Resolving a job against its env and this machine."""

import logging
import math
import os
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from trouper.algorithms.settings.off_policy import OffPolicySettings
from trouper.algorithms.settings.on_policy import ActorCriticSettings
from trouper.arrays import State
from trouper.envs.probe import probe
from trouper.envs.source import EnvSource
from trouper.errors import JobError
from trouper.machine import one_thread, usable_cpus
from trouper.networks.blueprint import Blueprint
from trouper.networks.inputs import route
from trouper.replay.layout import Layout
from trouper.spaces import Spaces, Stacks
from trouper.spec.job import EvaluationSettings, Job, changed
from trouper.storage.segment_writer import MOST_WAITING
from trouper.training.replay_sizes import fit_replay
from trouper.user_code import UserCode
from trouper.weights import Weights
from trouper.workers.evaluation import Trial
from trouper.workers.replay_shard import SEGMENT_BYTES, ReplayPlan
from trouper.workers.setup import Setup
from trouper.workers.shard import ShardPlan

log = logging.getLogger(__name__)

_CHECKED_STEPS = 200


@dataclass(frozen=True)
class Origin:
    """What a new run takes from an earlier one."""

    weights: Weights
    algorithm: State | None  # the critics and targets of one that learns from replay


@dataclass(frozen=True)
class Plan:
    """A job in which nothing that affects the result is left to choose."""

    job: Job
    source: EnvSource
    spaces: Spaces
    stacks: Stacks
    measured_bytes: int = 0  # of the weights, if they have been built
    origin: Origin | None = None

    @property
    def setup(self) -> Setup:
        job, head = self.job, self.job.algorithm.head(self.spaces.action)
        return Setup(job.seed, Blueprint(self.spaces, job.network, job.normalize, head, self.source.code))

    @property
    def weights_bytes(self) -> int:
        return self.measured_bytes or self.setup.blueprint.rough_bytes

    @property
    def shards(self) -> int:
        return int(self.job.rollout.shards)

    @property
    def actors(self) -> int:
        """Known after `placed`."""
        return int(self.job.resources.actors)

    @property
    def round_steps(self) -> int:
        return self.shards * self.job.rollout.envs_per_shard * self.job.rollout.length

    @property
    def replay_shards(self) -> list[ReplayPlan]:
        """Each stores a range of the envs, and every env has the same number of rows."""
        job, envs = self.job, self.shards * self.job.rollout.envs_per_shard
        if not (replay := job.replay):
            return []
        layout, edges = Layout(self.spaces, self.stacks), (envs * i // replay.shards for i in range(replay.shards + 1))
        return [
            ReplayPlan(i, job.seed, layout, replay, job.algorithm.gamma, range(*edge), replay.capacity // envs)
            for i, edge in enumerate(pairwise(edges))
        ]

    @property
    def bytes_in_flight(self) -> int:
        """At most, of fragments, weights, and samples and segments from the replay."""
        rollout, spaces, algorithm = self.job.rollout, self.spaces, self.job.algorithm
        rounds = (rollout.lag if rollout.order == "fixed" else min(rollout.lag, 2)) + 1
        fragments = self.round_steps * (spaces.observation_bytes + 4 * spaces.action.size + 16)
        total = rounds * fragments + (rollout.lag + 3) * self.weights_bytes
        if isinstance(algorithm, OffPolicySettings):
            samples = math.ceil(self.round_steps * algorithm.updates_per_step) * algorithm.batch_size
            total += 2 * samples * Layout(spaces, self.stacks).sample_bytes
            total += (len(self.replay_shards) + MOST_WAITING) * SEGMENT_BYTES
        return total

    def shard(self, index: int) -> ShardPlan:
        rollout, algorithm = self.job.rollout, self.job.algorithm
        power = algorithm.epsilon_power(index, self.shards) if isinstance(algorithm, OffPolicySettings) else 1.0
        info, clip = self.job.tracking.info, self.job.normalize.reward_clip
        return ShardPlan(index, self.source, rollout.envs_per_shard, rollout.length, info, power, clip)

    def placed(self, cpus: int) -> "Plan":
        """Settles the number of actors, for a machine or cluster with this many CPUs."""
        wanted = self.job.resources.actors
        actors = min(self.shards, max(1, cpus) if wanted == "auto" else wanted)
        if wanted != "auto" and wanted > actors:
            log.warning(
                f"using {actors} of {wanted} actors, because a shard can't be split; "
                "raise rollout.shards to use more (which changes the result)"
            )
        if actors > max(1, cpus):
            log.warning(f"{actors} actors will share {cpus} CPUs; resources.actors=auto gives the same result")
        return replace(self, job=changed(self.job, "resources", actors=actors))

    def require_spaces(self, trained_on: Spaces) -> None:
        if self.spaces.model_dump() != trained_on.model_dump():
            name = self.job.env.name
            raise JobError(f"the spaces of {name} are not those that this run trained on", ("env",))

    def trial(self, settings: EvaluationSettings, purpose: str = "evaluation") -> Trial:
        envs = self.job.rollout.envs_per_shard
        return Trial(self.source, settings.episodes, envs, settings.max_length, settings.deterministic, purpose)


def make_plan(job: Job, folder: Path | None, thorough: bool = False, stacks: Stacks | None = None) -> Plan:
    """`folder` holds the job's file. A thorough plan steps the env for longer, and accepts no fault.

    A job with a replay has its env searched for `stacks`, unless they are given.
    """
    if job.replay and not isinstance(job.algorithm, OffPolicySettings):
        raise JobError(f"{job.algorithm.name} has no replay; remove that section, or use sac, td3 or dqn", ("replay",))
    if job.names_modules:
        bases = [(folder or Path()) / os.path.expanduser(path) for path in job.module_paths]
        folders = dict.fromkeys(os.path.abspath(path) for path in (*filter(None, [folder]), *bases, Path()))
        job = job.model_copy(update={"module_paths": tuple(folders)})
    source, steps = EnvSource(job.env, UserCode(job.module_paths)), _CHECKED_STEPS if thorough else 1
    with one_thread():
        with_stacks = bool(job.replay and job.replay.share_frames and stacks is None)
        spaces, found = probe(source, job.rollout.envs_per_shard, steps, thorough, with_stacks)
    spaces, stacks = route(spaces, job.network), stacks or found
    plan = Plan(_resolve(job, source, Layout(spaces, stacks)), source, spaces, stacks)
    if not job.has_own_learner_code:
        return plan
    from trouper.workers.rehearsal import rehearse

    return replace(plan, measured_bytes=rehearse(plan.setup.blueprint, plan.job.algorithm))


def _resolve(job: Job, source: EnvSource, layout: Layout) -> Job:
    """Fills in every default that depends on the env or the machine."""
    if job.env.id:
        job = changed(job, "env", id=source.versioned_id)
    if job.rollout.shards == "auto":
        job = changed(job, "rollout", shards=usable_cpus())
    if source.clips_rewards:
        job = job.model_copy(update={"normalize": job.normalize.defaulting(reward_clip=1.0)})
    algorithm = job.algorithm.fitted(layout.spaces.action)
    algorithm = algorithm.defaulting(**algorithm.defaults_for(job.network, bool(layout.spaces.pictures)))
    if isinstance(algorithm, ActorCriticSettings):
        job = _fit_minibatches(job, algorithm)
    elif job.normalize.values:
        job = _without_value_normaliser(job)
    if isinstance(algorithm, OffPolicySettings):
        job = fit_replay(job, algorithm, layout)
    threads = usable_cpus() if job.resources.threads == "auto" else job.resources.threads
    if threads > usable_cpus():
        log.warning(f"the learner's {threads} threads outnumber the CPUs here, which is slow")
    return changed(job, "resources", device="cpu", threads=threads)


def _without_value_normaliser(job: Job) -> Job:
    if "values" in job.normalize.model_fields_set:
        raise JobError(
            f"normalize.values is for ppo and impala; remove it. For {job.algorithm.name}, normalize.rewards evens "
            "out the scale of the rewards",
            ("normalize", "values"),
        )
    return changed(job, "normalize", values=False)


def _fit_minibatches(job: Job, algorithm: ActorCriticSettings) -> Job:
    """The default gives way to a small round. A number that the user chose doesn't."""
    envs = int(job.rollout.shards) * job.rollout.envs_per_shard
    most, unit = (envs, "envs") if algorithm.splits_by_env(job.network) else (envs * job.rollout.length, "steps")
    if algorithm.minibatches > most and "minibatches" in algorithm.model_fields_set:
        raise JobError(
            f"algorithm.minibatches is {algorithm.minibatches}, but a round has only {most} {unit} to "
            "split; lower it, or enlarge the rollout",
            ("algorithm", "minibatches"),
        )
    return job.model_copy(update={"algorithm": algorithm.defaulting(minibatches=min(algorithm.minibatches, most))})
