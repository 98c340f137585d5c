"""A job that has been resolved against its env and this machine, and what each worker is told of it."""

import logging
import math
import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.algorithms.configs.on_policy import OnPolicyConfig
from trouper.algorithms.loading import AlgorithmSpec
from trouper.arrays import State
from trouper.datasets.split import DatasetSplit
from trouper.envs.goals import EnvGoalReward, takes_batches_of_goals
from trouper.envs.probe import Purpose
from trouper.errors import JobError, dotted
from trouper.experience import MEMORY, Owner
from trouper.league.league import learning_players
from trouper.learner.plan import LearnerPlan
from trouper.machine import one_thread, usable_cpus
from trouper.networks.inputs import route
from trouper.networks.model_config import TrainedModel
from trouper.replay.layout import Layout
from trouper.replay.shard import SEGMENT_BYTES, ReplayPlan
from trouper.rollout.central.batching import InferencePlan
from trouper.rollout.evaluation import Trial
from trouper.rollout.setup import Setup, ShardPlan
from trouper.spaces import Spaces, Stacks
from trouper.spec import reach
from trouper.spec.data_paths import with_absolute_paths
from trouper.spec.draft import job_text
from trouper.spec.job import EvaluationSettings, Job, changed
from trouper.spec.job_code import FOR_ENVS, code_of
from trouper.storage.checkpoints import Checkpoint, SavedPolicy, SavedRole
from trouper.storage.run_folder import RunFolder
from trouper.storage.segment_writer import MOST_WAITING
from trouper.training.callback import Callback, load_callbacks
from trouper.training.choosing import with_chosen_algorithm
from trouper.training.configuring import SHIPPED, configured, with_module_paths
from trouper.training.hardware import Capacity, device_settings, for_scoring, with_devices, with_fitting_gpu
from trouper.training.offline import require_a_real_env, split_dataset, with_dataset
from trouper.training.policy_mapping import PolicyMapping, cast, refuse_without_agents
from trouper.training.provenance import Inputs
from trouper.training.replay_layout import can_share_frames, layouts_of
from trouper.training.resolving import (
    masked_as_trained,
    model_config_for,
    require_normalised_keys,
    resolve,
    with_normalize_defaults,
)
from trouper.training.sources import Sources, try_envs
from trouper.training.teaching import with_teacher
from trouper.variables import value_of
from trouper.weights import Weights

log = logging.getLogger(__name__)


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
    policy_mapping: PolicyMapping | None = None  # where the env has several agents
    parent: Parent | None = None
    dataset: DatasetSplit | None = None
    inputs: Inputs | None = None  # like the next, once its envs have been examined
    inexact: tuple[str, ...] = ()  # why a run of it would not repeat
    callbacks: tuple[Callback, ...] = ()
    trained: SavedPolicy | None = None  # whose action head it keeps
    teacher: TrainedModel | None = None
    layouts: dict[Owner, Layout] = field(default_factory=dict)  # of the replay's rows
    batches_goals: bool = False  # whether the env's `compute_reward` takes a batch, for hindsight replay
    mixes_rows: bool = False  # whether the policy's rounding may depend on the other observations in a batch

    @property
    def setup(self) -> Setup:
        if self.policy_mapping:
            agent_spec = self.policy_mapping.agent_spec
            first = next(role.model_config for role in agent_spec.roles if role.learns and role.model_config)
            return Setup(self.job.seed, first, agent_spec, self.job.rollout.timeout_s)
        config = model_config_for(
            self.job, self.spaces, self.sources.own.code, self.trained.head if self.trained else None
        )
        return Setup(self.job.seed, config, None, self.job.rollout.timeout_s)

    @property
    def learner(self) -> LearnerPlan:
        job, algorithm, resources = self.job, self.job.algorithm, self.job.resources
        return LearnerPlan(
            setup=self.setup,
            algorithm=AlgorithmSpec.of(algorithm, code_of(job, ["algorithm"])),
            total_steps=job.steps,
            threads=int(resources.threads),
            device=device_settings(job, resources.device, for_updates=True),
            replay=job.replay,
            shard_sizes=job.rollout.sizes,
            learners=resources.learners,
            unit=self._least_envs,
            has_dataset=bool(self.dataset),
            rnd=job.exploration.rnd,
            teacher=self.teacher,
        )

    @cached_property
    def inference(self) -> InferencePlan | None:
        job = self.job
        if job.rollout.inference != "central":
            return None
        sizes = {i: size for i, size in enumerate(job.rollout.sizes) if self.sources.by_shard[i].may_be_served}
        device = device_settings(job, job.resources.device)
        return InferencePlan(self.setup, device, sizes, job.rollout.lag, self.mixes_rows)

    @property
    def _least_envs(self) -> int:
        algorithm = self.job.algorithm
        return algorithm.least_envs(self.job.network) if isinstance(algorithm, OnPolicyConfig) else 1

    @property
    def weights_bytes(self) -> int:
        one, league = self.measured_bytes or self.setup.model_config.rough_bytes, self.job.league
        players = len(learning_players(league)) * (1 + league.opponents) + league.average if league else 1
        return one * players * len(self.saved_roles or [one])

    @property
    def variables(self) -> dict[str, str]:
        """The values of the environment variables that the job names, which its workers need."""
        return {name: value_of(name) for _, name in reach.variables(self.job)}

    @property
    def saved_roles(self) -> dict[str, SavedRole] | None:
        return self.policy_mapping.saved if self.policy_mapping else None

    @property
    def trained_spaces(self) -> list[Spaces]:
        """Those of each policy that learns."""
        return [role.spaces for role in (self.saved_roles or {}).values() if not role.frozen_job] or [self.spaces]

    @property
    def shards(self) -> int:
        return len(self.sources.by_shard)

    @property
    def round_steps(self) -> int:
        return sum(self.job.rollout.sizes) * self.job.rollout.length

    @property
    def replay_shards(self) -> list[ReplayPlan]:
        """Each stores a range of the envs for one owner, and every env has the same number of rows."""
        job, firsts, plans = self.job, tuple(accumulate(self.job.rollout.sizes, initial=0)), list[ReplayPlan]()
        if not (replay := job.replay) or replay.on_device:
            return []
        envs = firsts[-1]
        edges = list(pairwise(envs * i // replay.shards for i in range(replay.shards + 1)))
        for owner, layout in self.layouts.items():
            plans += [
                ReplayPlan(
                    index=len(plans) + index,
                    seed=job.seed,
                    layout=layout,
                    settings=replay,
                    gamma=job.algorithm.gamma,
                    envs=range(start * layout.seats, stop * layout.seats),
                    slots=replay.capacity // envs,
                    first_envs=tuple(first * layout.seats for first in firsts),
                    goal_reward=EnvGoalReward(self.sources.own, self.batches_goals) if replay.hindsight else None,
                    owner=owner,
                    first_peer=len(plans),
                )
                for index, (start, stop) in enumerate(edges)
            ]
        return plans

    @property
    def bytes_in_flight(self) -> int:
        """At most, of fragments, weights, and samples and segments from the replay."""
        rollout, spaces, algorithm = self.job.rollout, self.spaces, self.job.algorithm
        rounds = (rollout.lag if rollout.order == "fixed" else min(rollout.lag, 2)) + 1
        steps = sum(rollout.sizes) * max(rollout.length, self.dataset.length if self.dataset else 0)
        extra_bytes = max((layout.extra_bytes for layout in self.layouts.values()), default=0)
        fragments = steps * (spaces.observation_bytes + 4 * spaces.action.size + 16 + extra_bytes)
        fragments *= len(self.policy_mapping.agent_spec.sides) if self.policy_mapping else 1
        total = rounds * fragments + (rollout.lag + 3) * self.weights_bytes
        if isinstance(algorithm, OffPolicyConfig) and (shards := self.replay_shards):
            samples = math.ceil(self.round_steps * algorithm.updates_per_step) * algorithm.batch_size
            for layout in self.layouts.values():
                total += 2 * samples * (layout.sample_bytes * shards[0].settings.window + layout.extra_bytes)
            total += (len(shards) + MOST_WAITING) * SEGMENT_BYTES
        return total

    def shard(self, index: int) -> ShardPlan:
        job, algorithm, source = self.job, self.job.algorithm, self.sources.by_shard[index]
        least_steps = algorithm.least_steps() if isinstance(algorithm, OnPolicyConfig) else 1
        needs_returns = job.normalize.rewards in (True, "bounded") or any(self.setup.model_config.head.follows)
        warmup_steps, warmup_correlation = 0, 0.0
        if isinstance(algorithm, OffPolicyConfig) and not job.network.head:
            warmup_steps, warmup_correlation = algorithm.warmup_steps, algorithm.warmup_correlation(self.spaces.action)
        return ShardPlan(
            index=index,
            source=source,
            envs=job.rollout.sizes[index],
            length=job.rollout.length,
            info_keys=job.tracking.info,
            epsilon_power=algorithm.epsilon_power(index, self.shards),
            reward_clip=job.normalize.reward_clip,
            return_gamma=algorithm.gamma if needs_returns else None,
            noise_correlation=job.exploration.noise_correlation,
            warmup_correlation=warmup_correlation,
            warmup_fragments=math.ceil(warmup_steps / self.round_steps),
            keeps_memories=any(MEMORY in layout.extras for layout in self.layouts.values()),
            has_replay=bool(self.layouts),
            least_columns=job.resources.learners * max(self._least_envs, math.ceil(least_steps / job.rollout.length)),
            dataset=self.dataset and self.dataset.of(sum(job.rollout.sizes[:index]), job.rollout.sizes[index]),
        )

    def saved_policy(self, weights: Weights, env_steps: int, best_step: int | None, folder: Path) -> SavedPolicy:
        head, place = self.setup.model_config.head, os.path.abspath(folder)
        return SavedPolicy(env_steps, self._job_text, self.spaces, weights, best_step, self.saved_roles, place, head)

    @cached_property
    def _job_text(self) -> str:
        return job_text(self.job)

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
    _require_variables(job, Job.model_fields)
    code_of(job, Job.model_fields)  # which names every object that is missing
    capacity = capacity or Capacity.here(job)
    job = configured(job if folder == SHIPPED else with_absolute_paths(job, folder), folder)
    job = with_chosen_algorithm(job, folder, purpose, capacity)
    algorithm = job.algorithm
    if job.replay and not isinstance(algorithm, OffPolicyConfig):
        raise JobError(f"{algorithm.name} has no replay; remove that section, or use sac, td3 or dqn", ("replay",))
    if isinstance(algorithm, OffPolicyConfig) and algorithm.only_imitates and not (job.dataset or trained):
        message = f"{algorithm.name} copies a dataset's actions; name one, as in dataset=pendulum/expert-v0"
        raise JobError(message, ("algorithm",))
    job = with_module_paths(with_dataset(job, folder), folder)
    callbacks = load_callbacks(job)
    plan = _plan_envs(job, folder, purpose, stacks, capacity, trained, origin_policy)
    dataset = split_dataset(plan.job, plan.spaces)
    job, teacher = with_teacher(plan.job, folder, plan.trained_spaces)
    layouts = layouts_of(job, plan.setup, plan.stacks)
    job = resolve(job, plan.sources, plan.trained_spaces, list(layouts.values()), dataset)
    plan = replace(plan, job=job, dataset=dataset, callbacks=callbacks, teacher=teacher, layouts=layouts)
    if job.replay and job.replay.hindsight:
        plan = replace(plan, batches_goals=takes_batches_of_goals(plan.sources.own, plan.spaces))
    if not job.has_own_learner_code:
        return plan
    from trouper.learner.rehearsal import rehearse

    size, inexact, mixing = rehearse(plan.learner, plan.inference is not None)
    if mixing:
        log.warning(
            f"in {mixing[0]}, an observation's outputs may round differently beside other observations, so central "
            "inference serves each shard on its own, which is slower. Use no shape or branch that follows from values"
        )
    return replace(plan, measured_bytes=size, inexact=tuple(inexact), mixes_rows=bool(mixing))


def scoring_plan(job: Job, trained: SavedPolicy) -> Plan:
    """Gives a plan that can only evaluate a trained policy. It needs neither the job's algorithm nor its callbacks."""
    _require_variables(job := for_scoring(job), FOR_ENVS)
    require_a_real_env(job)
    job = with_module_paths(with_absolute_paths(job, None), None)
    plan = replace(_plan_envs(job, None, "score", Stacks(), Capacity.here(job), trained, None), trained=trained)
    plan.require_spaces(trained)
    return plan


def _require_variables(job: Job, sections: Collection[str]) -> None:
    for key, name in reach.variables(job):
        if key[0] in sections and name not in os.environ:
            raise JobError(f"{dotted(key)} names the environment variable {name}, which is not set; set it", key)


def _plan_envs(
    job: Job,
    folder: Path | None,
    purpose: Purpose,
    stacks: Stacks | None,
    capacity: Capacity,
    trained: SavedPolicy | None,
    origin_policy: SavedPolicy | None,
) -> Plan:
    """Tries the job's envs, and settles its devices, its spaces, and which policy plays each agent."""
    asked, job = job.resources, with_devices(job, capacity)
    if job.rollout.shards == "auto":
        job = changed(job, "rollout", shards=usable_cpus())
    with one_thread():
        with_stacks = can_share_frames(job) and stacks is None
        job, sources = try_envs(job, purpose, with_stacks)
    if not trained and (unfit := next((tried for tried in sources.tried if tried.findings.refusal), None)):
        raise JobError(f"{unfit.source.settings.name}: {unfit.findings.refusal}", unfit.key)
    policy_mapping, origin, stacks, spaces = None, None, stacks or sources.findings.stacks, sources.spaces
    if trained and purpose != "score" and (job.replay or sources.own.agents):
        spaces = masked_as_trained(sources, trained)
    start = trained or origin_policy
    job = with_normalize_defaults(job)
    require_normalised_keys(job, sources.own.agents.spaces if sources.own.agents else [spaces])
    if sources.own.agents:
        # The number of a policy's moves varies from round to round, and each would need a graph.
        job = changed(job, "resources", graphs=False) if asked.graphs == "auto" else job
        job, policy_mapping = cast(job, sources.own, folder, trained, start)
        spaces = next(role.spaces for role in policy_mapping.saved.values() if not role.frozen_job)
        origin = Origin(Weights.pack(0, policy_mapping.frozen), None) if policy_mapping.frozen else None
    else:
        refuse_without_agents(job)
        spaces = route(spaces, job.network, start.spaces if start else None)
    plan = Plan(job, sources, spaces, stacks, origin=origin, policy_mapping=policy_mapping)
    if purpose == "score":
        return plan
    return replace(plan, job=with_fitting_gpu(job, asked, capacity, sources.by_shard, plan.trained_spaces))
