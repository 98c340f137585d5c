"""Resolving a job against its env and this machine."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from trouper.algorithms.settings.off_policy import OffPolicySettings
from trouper.algorithms.settings.on_policy import ActorCriticSettings
from trouper.envs.probe import probe
from trouper.envs.source import EnvSource
from trouper.errors import JobError
from trouper.machine import one_thread, usable_cpus, usable_memory
from trouper.replay.layout import Layout
from trouper.spaces import Spaces, Stacks
from trouper.spec.job import EvaluationSettings, Job, changed
from trouper.storage.segment_writer import MOST_WAITING
from trouper.training.replay_sizes import fit_replay
from trouper.workers.evaluation import Trial
from trouper.workers.replay_shard import SEGMENT_BYTES, ReplayPlan
from trouper.workers.setup import Setup
from trouper.workers.shard import ShardPlan

log = logging.getLogger(__name__)

_CHECKED_STEPS = 200
_MEMORY_SHARE = 0.9  # of this machine's, for a replay. The rest is for the processes.


@dataclass(frozen=True)
class Plan:
    """A job in which nothing that affects the result is left to choose."""

    job: Job
    source: EnvSource
    spaces: Spaces
    stacks: Stacks

    @property
    def setup(self) -> Setup:
        return Setup(self.job.seed, self.spaces, self.job.network, self.job.algorithm.head(self.spaces.action))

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
        sizes = (spaces.features, *self.job.network.hidden, self.setup.head.width)
        weights = 2 * 4 * sum(inputs * outputs for inputs, outputs in pairwise(sizes))
        rounds = (rollout.lag if rollout.order == "fixed" else min(rollout.lag, 2)) + 1
        fragments = self.round_steps * (spaces.observation_bytes + 4 * spaces.action.size + 16)
        total = rounds * fragments + (rollout.lag + 3) * weights
        if isinstance(algorithm, OffPolicySettings):
            samples = math.ceil(self.round_steps * algorithm.updates_per_step) * algorithm.batch_size
            total += 2 * samples * Layout(spaces, self.stacks).sample_bytes
            total += (len(self.replay_shards) + MOST_WAITING) * SEGMENT_BYTES
        return total

    def shard(self, index: int) -> ShardPlan:
        rollout, algorithm = self.job.rollout, self.job.algorithm
        power = algorithm.epsilon_power(index, self.shards) if isinstance(algorithm, OffPolicySettings) else 1.0
        return ShardPlan(index, self.source, rollout.envs_per_shard, rollout.length, self.job.tracking.info, power)

    def require_memory(self, nodes: Sequence[int] | None = None) -> None:
        """Refuses a replay that won't fit in these nodes' bytes, or else in this machine's, and too large a round."""
        _check_sizes(self)
        sizes = sorted((shard.memory for shard in self.replay_shards), reverse=True)
        room = list(nodes or [max(0, int(_MEMORY_SHARE * usable_memory()) - self.bytes_in_flight)])
        free = list(room)
        for size in sizes:
            free[free.index(max(free))] -= size
        if self.job.replay and min(free) < 0:
            where = "the cluster's nodes have" if nodes else "this machine has room for"
            advice = "lower it, or raise replay.shards to spread it" if len(room) > 1 else "lower it"
            raise JobError(
                f"replay.capacity of {self.job.replay.capacity:,} needs {_gibibytes(sum(sizes))} of memory, at "
                f"{round(sum(sizes) / self.job.replay.capacity):,} bytes a step, and {where} "
                f"{', '.join(map(_gibibytes, room[:8]))}; {advice}",
                ("replay", "capacity"),
            )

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
    if job.env.module:
        bases = [(folder or Path()) / os.path.expanduser(path) for path in job.module_paths]
        folders = dict.fromkeys(os.path.abspath(path) for path in (*filter(None, [folder]), *bases, Path()))
        job = job.model_copy(update={"module_paths": tuple(folders)})
    source = EnvSource(job.env, job.module_paths)
    with one_thread():
        steps, with_stacks = (
            _CHECKED_STEPS if thorough else 1,
            bool(job.replay and job.replay.share_frames and stacks is None),
        )
        spaces, found = probe(source, job.rollout.envs_per_shard, steps, thorough, with_stacks)
    stacks = stacks or found
    if job.env.id:
        job = changed(job, "env", id=source.versioned_id)
    if job.rollout.shards == "auto":
        job = changed(job, "rollout", shards=usable_cpus())
    algorithm = job.algorithm.fitted(spaces.action)
    if isinstance(algorithm, OffPolicySettings):
        job = fit_replay(job, algorithm, Layout(spaces, stacks))
    else:
        job = _fit_minibatches(job, algorithm)
    threads = usable_cpus() if job.resources.threads == "auto" else job.resources.threads
    return Plan(changed(job, "resources", device="cpu", threads=threads), source, spaces, stacks)


def _fit_minibatches(job: Job, algorithm: ActorCriticSettings) -> Job:
    """The default gives way to a small round. A number that the user chose doesn't."""
    rollout = job.rollout
    most, unit = algorithm.most_minibatches(int(rollout.shards) * rollout.envs_per_shard, rollout.length)
    if algorithm.minibatches > most and "minibatches" in algorithm.model_fields_set:
        raise JobError(
            f"algorithm.minibatches is {algorithm.minibatches}, but a round has only {most} {unit} to "
            "split; lower it, or enlarge the rollout",
            ("algorithm", "minibatches"),
        )
    return job.model_copy(update={"algorithm": algorithm.defaulting(minibatches=min(algorithm.minibatches, most))})


def _check_sizes(plan: Plan) -> None:
    job = plan.job
    # The learner holds a batch's features and activations in float32, besides what is in flight.
    samples, keys = plan.round_steps, "rollout.envs_per_shard, rollout.length"
    if isinstance(job.algorithm, OffPolicySettings):
        samples, keys = job.algorithm.batch_size, f"{keys}, algorithm.batch_size, algorithm.updates_per_step"
    needed = plan.bytes_in_flight + 4 * samples * (2 * plan.spaces.features + sum(job.network.hidden))
    if needed > usable_memory():
        raise JobError(
            f"a round of {plan.round_steps:,} steps needs about {_gibibytes(needed)}, and this machine has "
            f"{_gibibytes(usable_memory())}; lower {keys} or network.hidden",
            ("rollout",),
        )
    if int(job.resources.threads) > usable_cpus():
        log.warning(f"the learner's {job.resources.threads} threads outnumber the CPUs here, which is slow")


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
