"""Resolving a job against its env and this machine."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

from trouper.agents import Agents
from trouper.algorithms.settings import OWN, kind_of
from trouper.algorithms.settings.off_policy import OffPolicySettings
from trouper.algorithms.settings.on_policy import ActorCriticSettings
from trouper.arrays import State
from trouper.datasets.lanes import Lanes
from trouper.envs.probe import Purpose
from trouper.errors import JobError
from trouper.league.league import learning_players
from trouper.machine import one_thread, usable_cpus
from trouper.networks.blueprint import Blueprint
from trouper.networks.inputs import route, under
from trouper.replay.layout import Layout
from trouper.spaces import Spaces, Stacks
from trouper.spec.data_paths import with_absolute_paths
from trouper.spec.job import EvaluationSettings, Job, changed
from trouper.storage.checkpoints import Checkpoint, SavedPolicy, SavedRole
from trouper.storage.run_folder import RunFolder
from trouper.storage.segment_writer import MOST_WAITING
from trouper.training.casting import Casting, cast, refuse_without_agents
from trouper.training.hardware import Capacity, device_settings, with_devices
from trouper.training.offline import deal, with_dataset
from trouper.training.provenance import Inputs
from trouper.training.replay_sizes import fit_replay
from trouper.training.sources import Sources, try_envs, with_findings
from trouper.weights import Weights
from trouper.workers.evaluation import Trial
from trouper.workers.replay_shard import SEGMENT_BYTES, ReplayPlan
from trouper.workers.setup import LearnerPlan, Setup, ShardPlan

log = logging.getLogger(__name__)

SHIPPED = Path()
"""The folder of a job that came with its code. That is every process's working folder, so its paths stay relative."""


@dataclass(frozen=True)
class Origin:
    """What a new run takes from an earlier one."""

    weights: Weights
    algorithm: State | None  # the critics and targets of one that learns from replay


@dataclass(frozen=True)
class Parent:
    """What a new run continues from."""

    folder: RunFolder
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Plan:
    """A job in which nothing that affects the result is left to choose."""

    job: Job
    sources: Sources
    spaces: Spaces
    stacks: Stacks
    measured_bytes: int = 0  # of the weights, if they have been built
    origin: Origin | None = None
    casting: Casting | None = None  # where the env has several agents
    parent: Parent | None = None
    lanes: Lanes | None = None  # of its dataset
    inputs: Inputs | None = None  # like the next, once its envs have been examined
    inexact: tuple[str, ...] = ()  # why a run of it would not repeat

    @property
    def setup(self) -> Setup:
        if self.casting:
            company = self.casting.company
            first = next(role.blueprint for role in company.roles if role.learns and role.blueprint)
            return Setup(self.job.seed, first, company, self.job.rollout.timeout_s)
        job, head = self.job, self.job.algorithm.head(self.spaces.action)
        code, bf16 = self.sources.own.code, job.resources.precision == "bf16"
        return Setup(
            job.seed, Blueprint(self.spaces, job.network, job.normalize, head, code, bf16), None, job.rollout.timeout_s
        )

    @property
    def learner(self) -> LearnerPlan:
        job, algorithm, resources = self.job, self.job.algorithm, self.job.resources
        by_env = isinstance(algorithm, ActorCriticSettings) and algorithm.splits_by_env(job.network)
        return LearnerPlan(
            setup=self.setup,
            algorithm=algorithm,
            total_steps=job.steps,
            threads=int(resources.threads),
            device=device_settings(job, resources.device),
            replay=job.replay,
            shard_sizes=job.rollout.sizes,
            learners=resources.learners,
            unit=getattr(algorithm, "minibatches", 1) if by_env else 1,
            has_dataset=bool(self.lanes),
        )

    @property
    def weights_bytes(self) -> int:
        one, league = self.measured_bytes or self.setup.blueprint.rough_bytes, self.job.league
        players = len(learning_players(league)) * (1 + league.opponents) if league else 1
        return one * players * len(self.saved_roles or [one])

    @property
    def saved_roles(self) -> dict[str, SavedRole] | None:
        return self.casting.saved if self.casting else None

    @property
    def shards(self) -> int:
        return len(self.sources.by_shard)

    @property
    def round_steps(self) -> int:
        return sum(self.job.rollout.sizes) * self.job.rollout.length

    @property
    def replay_shards(self) -> list[ReplayPlan]:
        """Each stores a range of the envs, and every env has the same number of rows."""
        job, firsts = self.job, tuple(accumulate(self.job.rollout.sizes, initial=0))
        if not (replay := job.replay) or replay.on_device:
            return []
        envs = firsts[-1]
        layout, edges = Layout(self.spaces, self.stacks), (envs * i // replay.shards for i in range(replay.shards + 1))
        return [
            ReplayPlan(i, job.seed, layout, replay, job.algorithm.gamma, range(*edge), replay.capacity // envs, firsts)
            for i, edge in enumerate(pairwise(edges))
        ]

    @property
    def bytes_in_flight(self) -> int:
        """At most, of fragments, weights, and samples and segments from the replay."""
        rollout, spaces, algorithm = self.job.rollout, self.spaces, self.job.algorithm
        rounds = (rollout.lag if rollout.order == "fixed" else min(rollout.lag, 2)) + 1
        steps = sum(rollout.sizes) * max(rollout.length, self.lanes.length if self.lanes else 0)
        fragments = steps * (spaces.observation_bytes + 4 * spaces.action.size + 16)
        fragments *= len(self.casting.company.sides) if self.casting else 1
        total = rounds * fragments + (rollout.lag + 3) * self.weights_bytes
        if isinstance(algorithm, OffPolicySettings) and self.replay_shards:
            samples = math.ceil(self.round_steps * algorithm.updates_per_step) * algorithm.batch_size
            total += 2 * samples * Layout(spaces, self.stacks).sample_bytes
            total += (len(self.replay_shards) + MOST_WAITING) * SEGMENT_BYTES
        return total

    def shard(self, index: int) -> ShardPlan:
        job, algorithm, source = self.job, self.job.algorithm, self.sources.by_shard[index]
        minibatches = getattr(algorithm, "minibatches", 1)
        needs_returns = job.normalize.rewards is True or any(self.setup.blueprint.head.follows)
        return ShardPlan(
            index=index,
            source=source,
            envs=job.rollout.sizes[index],
            length=job.rollout.length,
            info_keys=job.tracking.info,
            epsilon_power=algorithm.epsilon_power(index, self.shards)
            if isinstance(algorithm, OffPolicySettings)
            else 1.0,
            reward_clip=job.normalize.reward_clip,
            return_gamma=algorithm.gamma if needs_returns else None,
            least_columns=job.resources.learners * max(self.learner.unit, math.ceil(minibatches / job.rollout.length)),
            lanes=self.lanes and self.lanes.of(sum(job.rollout.sizes[:index]), job.rollout.sizes[index]),
        )

    def require_spaces(self, trained: SavedPolicy) -> None:
        """A policy that was trained may be played beside others than it was."""
        now, then = (
            {name: role.spaces for name, role in (roles or {}).items()} for roles in (self.saved_roles, trained.roles)
        )
        pairs = (
            [(spaces, then.get(name)) for name, spaces in now.items()]
            if now or then
            else [(self.spaces, trained.spaces)]
        )
        if not pairs or any(not old or new.declared() != old.declared() for new, old in pairs):
            name = self.job.env.name
            raise JobError(f"the spaces of {name} are not those that this run trained on", ("env",))

    def trial(self, settings: EvaluationSettings, purpose: str = "evaluation") -> Trial:
        source, envs = self.sources.evaluated, self.sources.evaluated_size
        if settings.envs != "auto" and not source.own_process:
            envs = settings.envs
        elif not (source.tensors or source.builder.is_stock):  # It may carry state from one episode to the next.
            envs = 1
        episodes, keys = settings.episodes, self.job.tracking.info
        return Trial(
            source, episodes, envs, settings.max_length, settings.deterministic, purpose, settings.opponent, keys
        )


def make_plan(
    job: Job,
    folder: Path | None,
    purpose: Purpose = "here",
    stacks: Stacks | None = None,
    capacity: Capacity | None = None,
    trained: SavedPolicy | None = None,
    origin_policy: SavedPolicy | None = None,
) -> Plan:
    """`folder` holds the job's file. The `capacity` is this machine's unless given.

    A job with a replay has its env searched for `stacks`, unless they are given. A run that has been `trained`
    holds its own frozen policies. Observations reach the networks as they did in that run, or in the `origin_policy`
    that a new one starts from.
    """
    if job.replay and not isinstance(job.algorithm, OffPolicySettings):
        raise JobError(f"{job.algorithm.name} has no replay; remove that section, or use sac, td3 or dqn", ("replay",))
    if job.algorithm.name == "bc" and not (job.dataset or trained):
        raise JobError("bc copies a dataset's actions; name one, as in dataset=pendulum/expert-v0", ("algorithm",))
    job = with_dataset(job if folder == SHIPPED else with_absolute_paths(job, folder), folder)
    if job.names_modules:
        bases = [(folder or Path()) / os.path.expanduser(path) for path in job.module_paths]
        resolved = os.path.normpath if folder == SHIPPED else os.path.abspath
        folders = dict.fromkeys(resolved(path) for path in (*filter(None, [folder]), *bases, Path()))
        job = job.model_copy(update={"module_paths": tuple(folders)})
    if job.resources.learners > 1 and kind_of(job.algorithm) == OWN:
        message = (
            f"{job.algorithm.name} takes its own gradient steps, which learners can't share; set resources.learners=1"
        )
        raise JobError(message, ("resources", "learners"))
    graphs, job = job.resources.graphs, with_devices(job, capacity or Capacity.here(job))
    if job.rollout.shards == "auto":
        job = changed(job, "rollout", shards=usable_cpus())
    with one_thread():
        with_stacks = bool(job.replay and job.replay.share_frames and stacks is None)
        job, sources = try_envs(job, purpose, with_stacks)
    if not trained and (unfit := next((tried for tried in sources.tried if tried.findings.refusal), None)):
        raise JobError(f"{unfit.source.settings.name}: {unfit.findings.refusal}", unfit.key)
    casting, origin, stacks, spaces = None, None, stacks or sources.findings.stacks, sources.spaces
    if trained and purpose != "score" and (job.replay or sources.own.agents):
        spaces = _masked_as_trained(sources, trained)
    start = trained or origin_policy
    _require_normalised_keys(job, sources.own.agents.spaces if sources.own.agents else [spaces])
    if sources.own.agents:
        # The number of a policy's moves varies from round to round, and each would need a graph.
        job = changed(job, "resources", graphs=False) if graphs == "auto" else job
        job, casting = cast(job, sources.own, folder, trained, start)
        spaces = next(role.spaces for role in casting.saved.values() if not role.frozen_job)
        origin = Origin(Weights.pack(0, casting.frozen), None) if casting.frozen else None
    else:
        refuse_without_agents(job)
        spaces = route(spaces, job.network, start.spaces if start else None)
    job = _resolve(job, sources, Layout(spaces, stacks), lanes := deal(job, spaces))
    plan = Plan(job, sources, spaces, stacks, origin=origin, casting=casting, lanes=lanes)
    if not job.has_own_learner_code:
        return plan
    from trouper.workers.rehearsal import rehearse

    return replace(plan, measured_bytes=rehearse(plan.setup.blueprint, plan.job.algorithm))


def _masked_as_trained(sources: Sources, trained: SavedPolicy) -> Spaces:
    """The steps that a replay or a game has stored either all have a mask or have none."""
    before = [trained.spaces, *(role.spaces for role in (trained.roles or {}).values())]
    had_masks = any(spaces.has_mask_in_info for spaces in before)
    if had_masks or not sources.spaces.has_mask_in_info:
        return sources.spaces
    log.warning("this run was trained without its env's action masks, and goes on so; a new run would use them")
    if agents := sources.own.agents:
        each = tuple(spaces.without_info_mask() for spaces in agents.spaces)
        sources.own.agents = Agents(names=agents.names, spaces=each, state=agents.state)
    return sources.spaces.without_info_mask()


def _require_normalised_keys(job: Job, each: Sequence[Spaces]) -> None:
    spaces, place = each[0].with_leaves(leaf for own in each for leaf in own.leaves), ("normalize", "observations")
    for key in () if isinstance(keys := job.normalize.observations, bool) else keys:
        if not any(leaf.kind == "real" for leaf in under(key, spaces, place)):
            message = f"normalize.observations names {key!r}, which holds only pictures, flags or categories; remove it"
            raise JobError(message, place)


def _resolve(job: Job, sources: Sources, layout: Layout, lanes: Lanes | None) -> Job:
    """Fills in every default that depends on the env or the machine."""
    job = with_findings(job, sources)
    if sources.own.builder.clips_rewards:
        job = job.model_copy(update={"normalize": job.normalize.defaulting(reward_clip=1.0)})
    if job.normalize.rewards == "auto" and not job.replay:
        message = (
            f"normalize.rewards: auto is for an algorithm with a replay; for {job.algorithm.name}, use true or false"
        )
        raise JobError(message, ("normalize", "rewards"))
    if getattr(job.algorithm, "temperature", None) == "auto":  # A fixed one is in the units of the env's rewards.
        job = job.model_copy(update={"normalize": job.normalize.defaulting(rewards="auto")})
    algorithm = job.algorithm.fitted(layout.spaces.action)
    algorithm = algorithm.defaulting(**algorithm.defaults_for(job.network, bool(layout.spaces.pictures)))
    if getattr(algorithm, "bounds_weight", 0) and sum(layout.spaces.action.sizes) == layout.spaces.action.size:
        log.warning("algorithm.bounds_weight has no effect without Box actions")
    _require_envs_for_each_learner(job)
    if isinstance(algorithm, ActorCriticSettings):
        job = _fit_minibatches(job, algorithm)
    elif job.normalize.values:
        job = _without_value_normaliser(job)
    if isinstance(algorithm, OffPolicySettings):
        job = fit_replay(job, algorithm, layout, all(s.tensors and s.on_gpu for s in sources.by_shard), lanes)
    threads = usable_cpus() if job.resources.threads == "auto" else job.resources.threads
    if threads > usable_cpus():
        log.warning(f"the learner's {threads} threads outnumber the CPUs here, which is slow")
    return changed(job, "resources", threads=threads)


def _without_value_normaliser(job: Job) -> Job:
    if "values" in job.normalize.model_fields_set:
        raise JobError(
            f"normalize.values is for ppo and impala; remove it. For {job.algorithm.name}, normalize.rewards evens "
            "out the scale of the rewards",
            ("normalize", "values"),
        )
    return changed(job, "normalize", values=False)


def _fewest_envs(job: Job) -> int:
    """In a round. In arrival order, one small shard may fill it."""
    sizes = job.rollout.sizes
    return sum(sizes) if job.rollout.order == "fixed" else min(sizes) * len(sizes)


def _require_envs_for_each_learner(job: Job) -> None:
    if job.resources.learners > _fewest_envs(job):
        raise JobError(
            f"{job.resources.learners} learners can't share a round of {_fewest_envs(job)} envs; lower "
            "resources.learners, or enlarge the rollout",
            ("resources", "learners"),
        )


def _fit_minibatches(job: Job, algorithm: ActorCriticSettings) -> Job:
    """The default gives way to a small round. A number that the user chose doesn't."""
    envs = _fewest_envs(job) // job.resources.learners
    most, unit = (envs, "envs") if algorithm.splits_by_env(job.network) else (envs * job.rollout.length, "steps")
    if algorithm.minibatches > most and "minibatches" in algorithm.model_fields_set:
        each = " for each learner" * (job.resources.learners > 1)
        raise JobError(
            f"algorithm.minibatches is {algorithm.minibatches}, but a round has only {most} {unit}{each} to "
            "split; lower it, or enlarge the rollout",
            ("algorithm", "minibatches"),
        )
    return job.model_copy(update={"algorithm": algorithm.defaulting(minibatches=min(algorithm.minibatches, most))})
