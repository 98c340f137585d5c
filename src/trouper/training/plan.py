"""Resolving a job against its env and this machine."""

import logging
import os
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from trouper.envs.probe import probe
from trouper.envs.source import EnvSource
from trouper.errors import JobError
from trouper.machine import one_thread, usable_cpus, usable_memory
from trouper.spaces import Ranges, Spaces
from trouper.spec.job import EvaluationSettings, Job, changed
from trouper.workers.evaluation import Trial
from trouper.workers.setup import Setup

log = logging.getLogger(__name__)

_CHECKED_STEPS = 200


@dataclass(frozen=True)
class Plan:
    """A job in which nothing that affects the result is left to choose."""

    job: Job
    source: EnvSource
    spaces: Spaces

    @property
    def setup(self) -> Setup:
        return Setup(self.job.seed, self.spaces, self.job.network)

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
    def bytes_in_flight(self) -> int:
        """At most, of fragments and weights."""
        rollout, spaces = self.job.rollout, self.spaces
        observation = sum(leaf.size * leaf.numpy_dtype.itemsize for leaf in spaces.leaves)
        sizes = (spaces.features, *self.job.network.hidden, spaces.action.size)
        weights = 2 * 4 * sum(inputs * outputs for inputs, outputs in pairwise(sizes))
        rounds = (rollout.lag if rollout.order == "fixed" else min(rollout.lag, 2)) + 1
        fragments = self.round_steps * (observation + 4 * spaces.action.size + 16)
        return rounds * fragments + (rollout.lag + 3) * weights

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


def make_plan(job: Job, folder: Path | None, thorough: bool = False) -> Plan:
    """`folder` holds the job's file. A thorough plan steps the env for longer, and accepts no fault."""
    if job.env.module:
        bases = [(folder or Path()) / os.path.expanduser(path) for path in job.module_paths]
        folders = dict.fromkeys(os.path.abspath(path) for path in (*filter(None, [folder]), *bases, Path()))
        job = job.model_copy(update={"module_paths": tuple(folders)})
    source = EnvSource(job.env, job.module_paths)
    with one_thread():
        spaces = probe(source, job.rollout.envs_per_shard, _CHECKED_STEPS if thorough else 1, thorough)
    if job.env.id:
        job = changed(job, "env", id=source.versioned_id)
    if isinstance(spaces.action, Ranges):
        defaults = job.algorithm.defaults_for_box_actions().items()
        job = changed(job, "algorithm", **{k: v for k, v in defaults if k not in job.algorithm.model_fields_set})
    if job.rollout.shards == "auto":
        job = changed(job, "rollout", shards=usable_cpus())
    job = _fit_minibatches(job)
    threads = usable_cpus() if job.resources.threads == "auto" else job.resources.threads
    plan = Plan(changed(job, "resources", device="cpu", threads=threads), source, spaces)
    _check_sizes(plan)
    return plan


def _fit_minibatches(job: Job) -> Job:
    """The default gives way to a small round. A number that the user chose doesn't."""
    algorithm, rollout = job.algorithm, job.rollout
    most, unit = algorithm.most_minibatches(int(rollout.shards) * rollout.envs_per_shard, rollout.length)
    if algorithm.minibatches > most and "minibatches" in algorithm.model_fields_set:
        raise JobError(
            f"algorithm.minibatches is {algorithm.minibatches}, but a round has only {most} {unit} to "
            "split; lower it, or enlarge the rollout",
            ("algorithm", "minibatches"),
        )
    return changed(job, "algorithm", minibatches=min(algorithm.minibatches, most))


def _check_sizes(plan: Plan) -> None:
    job = plan.job
    # The learner holds a round's features and activations in float32, besides what is in flight.
    needed = plan.bytes_in_flight + 4 * plan.round_steps * (2 * plan.spaces.features + sum(job.network.hidden))
    if needed > usable_memory():
        raise JobError(
            f"a round of {plan.round_steps:,} steps needs about {needed / 2**30:,.1f} GiB, and this machine has "
            f"{usable_memory() / 2**30:,.1f}; lower rollout.envs_per_shard, rollout.length or network.hidden",
            ("rollout",),
        )
    if int(job.resources.threads) > usable_cpus():
        log.warning(f"the learner's {job.resources.threads} threads outnumber the CPUs here, which is slow")
