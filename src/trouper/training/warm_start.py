"""`network.init_from`: starting from an earlier run's weights."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trouper.agents import MAIN, prefix
from trouper.arrays import State
from trouper.envs.probe import Purpose
from trouper.errors import JobError, RunError
from trouper.networks.settings import HeadSettings, NetworkSettings
from trouper.spaces import Spaces
from trouper.spec.job import Job, changed
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.choosing import with_algorithm_of
from trouper.training.configuring import configured
from trouper.training.hardware import Capacity
from trouper.training.plan import Origin, Plan, make_plan
from trouper.training.saved_runs import SavedRun, head_of
from trouper.weights import Weights

_KEY = ("network", "init_from")
_NORMALISERS = {"observations", "pixels", "rewards"}
_SHAPING = [key for key in NetworkSettings.model_fields if key not in ("log_std", "init_from")]


def shaped_like(job: Job, old: Job) -> Job:
    """The keys that shape the networks are the old job's, where this one leaves them out."""
    left_out = _NORMALISERS - job.normalize.model_fields_set
    rules = old.normalize.rewards, job.algorithm.normalize_defaults().get("rewards")
    if "bounded" in rules and job.algorithm.name != old.algorithm.name:  # That rule belongs to its algorithm.
        left_out.discard("rewards")
    inherited = {
        "network": job.network.defaulting(**{key: getattr(old.network, key) for key in _SHAPING}),
        "normalize": job.normalize.model_copy(update={key: getattr(old.normalize, key) for key in left_out}),
        "module_paths": job.module_paths + old.module_paths * bool(old.network.own_modules),
    }
    return job.model_copy(update=inherited)


def warm_plan(job: Job, folder: Path | None, purpose: Purpose, capacity: Capacity) -> Plan:
    wanted = job.network.init_from
    assert wanted
    job = configured(job, folder)
    try:
        saved = (run := SavedRun.named_by(wanted, folder)).policy(wanted.checkpoint)
        job = with_algorithm_of(job, old := run.draft(saved).job())
        state = run.folder.checkpoints.state(saved.env_steps)["learner"] if job.replay else {}
    except (JobError, RunError) as error:
        raise JobError(f"network.init_from: {error}", _KEY) from None
    path = run.name
    # The step is written down, so that job.yaml never names other weights after the origin has trained on.
    pinned = wanted.model_copy(update={"run": path, "checkpoint": saved.env_steps})
    job = changed(shaped_like(job, old), "network", init_from=pinned)
    shaping = (key for key in job.algorithm.shaping_keys() if key in type(old.algorithm).model_fields)
    inherited = job.algorithm.defaulting(**{key: getattr(old.algorithm, key) for key in shaping})
    job = job.model_copy(update={"algorithm": inherited})
    plan = make_plan(job, folder, purpose, capacity=capacity, origin_policy=saved)
    arrays = {} if plan.origin is None else plan.origin.weights.unpack()
    for start, spaces, source in _takers(plan, saved):
        keys, old_head = plan.job.algorithm.shaping_keys(), head_of(source, old)
        theirs, head = _shape(old, source.spaces, old_head, keys), plan.job.algorithm.head(spaces.action)
        for name, own in _shape(plan.job, spaces, head, keys).items():
            if own != theirs.get(name, own):
                message = f"the weights of {path} don't fit this job: {name} was {theirs.get(name)}, and is {own}"
                raise JobError(message, _KEY)
        left_out = () if head.q_critic == old_head.q_critic else ("critic.",)
        given = source.weights.unpack()
        arrays |= {start + name: array for name, array in given.items() if not name.startswith(left_out)}
    teams = prefix(MAIN) + "/"  # which begins the names of their own normalisers
    if plan.policy_mapping and plan.policy_mapping.agent_spec.teams:
        arrays |= {name: array for name, array in saved.weights.unpack().items() if name.startswith(teams)}
    return replace(plan, origin=Origin(Weights.pack(0, arrays), _algorithm_state(plan, saved, state, old)))


def _algorithm_state(plan: Plan, saved: SavedPolicy, learner: State, old: Job) -> State | None:
    """With several agents, it gives one for each policy or team, by name."""
    now, before = plan.job.normalize, old.normalize
    has_same_scale = (now.rewards, now.reward_scale) == (before.rewards, before.reward_scale)

    def state_of(policy: SavedPolicy, team: str = "") -> State | None:
        state = policy.algorithm_state(learner, team)
        return state if has_same_scale or not state else _without_learned_numbers(state)

    if not (agent_spec := plan.setup.agent_spec):
        return state_of(saved.named(None))
    if agent_spec.teams:
        return {team.name: state_of(saved, team.name) for team in agent_spec.teams if saved.roles}
    learning = {name: role for name, role in (plan.saved_roles or {}).items() if not role.frozen_job}
    return {name: state_of(saved.playing(role.agents[0])) for name, role in learning.items()}


def _without_learned_numbers(state: State) -> State:
    """Leaves out the parameters that are one number. A temperature, for one, is on the scale of the rewards."""
    kept = {}
    for name, (kind, contents) in state["attributes"].items():
        if kind != "parameter" or np.size(contents[0][1]) > 1:
            kept[name] = [kind, contents]
    return state | {"attributes": kept}


def _takers(plan: Plan, saved: SavedPolicy) -> Iterator[tuple[str, Spaces, SavedPolicy]]:
    """Each policy that learns: the start of its arrays' names, its spaces, and what played its agent before."""
    try:
        if plan.saved_roles is None:
            yield "", plan.spaces, saved.named(None)
        for name, role in (plan.saved_roles or {}).items():
            if not role.frozen_job:
                yield prefix(MAIN, name), role.spaces, saved.playing(role.agents[0])
    except JobError as error:
        raise JobError(f"network.init_from: {error}", _KEY) from None


def _shape(job: Job, spaces: Spaces, head: HeadSettings, algorithm_keys: list[str]) -> dict[str, Any]:
    """Gives what must be equal for weights to carry over. The env and its bounds may differ."""
    given = job.algorithm.model_dump(mode="json")
    return {
        "the algorithm": "an on-policy one" if head.has_critic else f"an off-policy one with a {head.kind} policy",
        **{f"network.{key}": getattr(job.network, key) for key in _SHAPING if key != "critic"},
        "normalize.observations": job.normalize.observations,
        "normalize.pixels": job.normalize.pixels,
        "the observation": ", ".join(f"{leaf.name} ({leaf.kind}, {leaf.input_shape})" for leaf in spaces.inputs),
        "the action": f"{spaces.action.size} outputs, with choices {spaces.action.sizes}",
        **{f"algorithm.{key}": given[key] for key in algorithm_keys if key in given},
        "algorithm.duelling": head.duelling,
        "the number of outputs for each action": head.atoms,
        "algorithm.noisy": head.noisy,
        "the policy's layer normalisation": head.layer_norm,
        # An off-policy algorithm has critics if it has the keys that shape them.
        **({"network.critic": job.network.critic} if given.keys() & algorithm_keys or head.has_critic else {}),
    }
