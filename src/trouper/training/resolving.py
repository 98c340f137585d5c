"""Filling in the defaults that depend on a job's env, and refusing the keys that don't fit it."""

import logging
from collections.abc import Sequence

from trouper.agents import Agents
from trouper.algorithms.configs.base import AlgorithmConfig
from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.algorithms.configs.on_policy import OnPolicyConfig
from trouper.datasets.split import DatasetSplit
from trouper.errors import JobError
from trouper.machine import usable_cpus
from trouper.networks.inputs import under
from trouper.networks.model_config import ModelConfig
from trouper.networks.settings import HeadSettings
from trouper.replay.layout import Layout
from trouper.spaces import Spaces
from trouper.spec.job import Job, changed
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.replay_sizes import fit_replay
from trouper.training.sources import Sources, with_findings
from trouper.user_code import UserCode

log = logging.getLogger(__name__)


def model_config_for(job: Job, spaces: Spaces, code: UserCode, head: HeadSettings | None = None) -> ModelConfig:
    """Describes a model that this job trains. A saved one has its `head`, so the algorithm need not be asked."""
    head, resources = head or job.algorithm.head(spaces.action), job.resources
    return ModelConfig(spaces, job.network, job.normalize, head, code, resources.precision == "bf16", resources.kernels)


def masked_as_trained(sources: Sources, trained: SavedPolicy) -> Spaces:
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


def require_normalised_keys(job: Job, each: Sequence[Spaces]) -> None:
    spaces, place = each[0].with_leaves(leaf for own in each for leaf in own.leaves), ("normalize", "observations")
    for key in () if isinstance(keys := job.normalize.observations, bool) else keys:
        if not any(leaf.kind == "real" for leaf in under(key, spaces, place)):
            message = f"normalize.observations names {key!r}, which holds only pictures, flags or categories; remove it"
            raise JobError(message, place)


def resolve(
    job: Job, sources: Sources, spaces: Sequence[Spaces], layouts: Sequence[Layout], dataset: DatasetSplit | None
) -> Job:
    """Fills in every default that depends on the env or the machine. The `spaces` are each learning policy's."""
    job = with_findings(job, sources)
    if sources.own.builder.clips_rewards:
        job = job.model_copy(update={"normalize": job.normalize.defaulting(reward_clip=1.0)})
    algorithm = fitted_algorithm(job, spaces)
    if job.network.memory_kwargs and not job.network.own("memory"):
        message = "network.memory_kwargs are for a module of your own, given as memory: module:name"
        raise JobError(message, ("network", "memory_kwargs"))
    _require_envs_for_each_learner(job)
    _require_shards_to_serve(job, sources)
    _require_possible_exploration(job, spaces[0], bool(sources.own.agents))
    if job.normalize.values and not algorithm.normalizes_values:
        job = _without_value_normaliser(job)
    if isinstance(algorithm, OnPolicyConfig):
        learners = job.resources.learners
        fitted = algorithm.fitted_to_round(_fewest_envs(job) // learners, job.rollout.length, job.network, learners)
        job = job.model_copy(update={"algorithm": fitted})
    if isinstance(algorithm, OffPolicyConfig):
        job = fit_replay(job, algorithm, spaces[0].action, layouts, sources.by_shard, dataset)
    threads = usable_cpus() if job.resources.threads == "auto" else job.resources.threads
    if threads > usable_cpus():
        log.warning(f"the learner's {threads} threads outnumber the CPUs here, which is slow")
    return changed(job, "resources", threads=threads)


def with_normalize_defaults(job: Job) -> Job:
    return job.model_copy(update={"normalize": job.normalize.defaulting(**job.algorithm.normalize_defaults())})


def fitted_algorithm(job: Job, spaces: Sequence[Spaces]) -> AlgorithmConfig:
    """Gives its config with the defaults for these spaces, or refuses a job that it can't train."""
    if isinstance(rule := job.normalize.rewards, str) and not job.replay:
        message = (
            f"normalize.rewards: {rule} is for an algorithm with a replay; for {job.algorithm.name}, use true or false"
        )
        raise JobError(message, ("normalize", "rewards"))
    job.algorithm.require_rewards(job.normalize, job.replay)
    algorithm = _fitted_to_all(job.algorithm, spaces)
    return algorithm.defaulting(**algorithm.defaults_for(job.network, spaces[0].picture_size))


def _fitted_to_all(algorithm: AlgorithmConfig, spaces: Sequence[Spaces]) -> AlgorithmConfig:
    """Defaults follow the first policy's actions. A key stays `auto` if another's would give it another value."""
    actions = {own.action.model_dump_json(): own.action for own in spaces}
    try:
        first, *others = (algorithm.fitted(action) for action in actions.values())
    except JobError as error:
        if len({action.kind for action in actions.values()}) > 1:
            error.args = (f"{error}. Its agents have actions of several kinds, as ppo, sac and maddpg allow",)
        raise
    automatic = [key for key, value in algorithm if isinstance(value, str) and value == "auto"]
    differing = [key for key in automatic if any(getattr(other, key) != getattr(first, key) for other in others)]
    return first.model_copy(update=dict.fromkeys(differing, "auto"))


def _without_value_normaliser(job: Job) -> Job:
    if "values" in job.normalize.model_fields_set:
        raise JobError(
            "normalize.values is for ppo, impala and algorithms with their configs; remove it. For "
            f"{job.algorithm.name}, normalize.rewards evens out the scale of the rewards",
            ("normalize", "values"),
        )
    return changed(job, "normalize", values=False)


def _require_possible_exploration(job: Job, spaces: Spaces, has_agents: bool) -> None:
    exploration, action = job.exploration, spaces.action
    if job.dataset and not job.dataset.online and (exploration.rnd or exploration.noise_correlation):
        raise JobError("this job only learns from a dataset, so it can't explore; remove exploration", ("exploration",))
    for is_wrong, needs in (
        (action.size == sum(action.sizes), "Box actions"),
        (has_agents, "an env with one agent"),
        (job.network.head, "a built-in action head"),
    ):
        if exploration.noise_correlation and is_wrong:
            message = f"exploration.noise_correlation needs {needs}; remove it"
            raise JobError(message, ("exploration", "noise_correlation"))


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


def _require_shards_to_serve(job: Job, sources: Sources) -> None:
    for is_wrong, reason in (
        (sources.own.agents, "serves one policy, and this env has several agents"),
        (job.dataset, "can't serve a job with a dataset"),
        (not any(own.may_be_served for own in sources.by_shard), "is for envs on a CPU that give NumPy's arrays"),
    ):
        if job.rollout.inference == "central" and is_wrong:
            raise JobError(f"rollout.inference: central {reason}; remove it", ("rollout", "inference"))
