"""`network.init_from`: starting from an earlier run's weights."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from trouper.agents import MAIN, prefix
from trouper.envs.probe import Purpose
from trouper.errors import JobError, RunError
from trouper.spaces import Spaces
from trouper.spec.job import Job, changed
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.hardware import Capacity
from trouper.training.plan import Origin, Plan, make_plan
from trouper.training.saved_runs import SavedRun
from trouper.weights import Weights

_KEY = ("network", "init_from")
_FAMILIES = dict.fromkeys(("bc", "iql", "sac"), "bc, iql or sac")  # which have the same policy and critics
_NORMALISERS = {"observations", "pixels", "rewards"}
_SHAPING = (
    "hidden",
    "activation",
    "encoder",
    "encoder_kwargs",
    "channels",
    "memory",
    "memory_size",
    "central_critic",
    "critic_only",
)


def shaped_like(job: Job, old: Job) -> Job:
    """The keys that shape the networks are the old job's, where this one leaves them out."""
    left_out = _NORMALISERS - job.normalize.model_fields_set
    inherited = {
        "network": job.network.defaulting(**{key: getattr(old.network, key) for key in _SHAPING}),
        "normalize": job.normalize.model_copy(update={key: getattr(old.normalize, key) for key in left_out}),
        "module_paths": job.module_paths + old.module_paths * bool(old.network.own_encoder),
    }
    return job.model_copy(update=inherited)


def warm_plan(job: Job, folder: Path | None, purpose: Purpose, capacity: Capacity) -> Plan:
    wanted = job.network.init_from
    assert wanted
    try:
        saved = (run := SavedRun.named_by(wanted, folder)).policy(wanted.checkpoint)
        state = run.folder.checkpoints.state(saved.env_steps)["learner"]["algorithm"] if job.replay else None
    except (JobError, RunError) as error:
        raise JobError(f"network.init_from: {error}", _KEY) from None
    old, path = run.draft(saved).job(), run.name
    # The step is written down, so that job.yaml never names other weights after the origin has trained on.
    pinned = wanted.model_copy(update={"run": path, "checkpoint": saved.env_steps})
    job = changed(shaped_like(job, old), "network", init_from=pinned)
    plan = make_plan(job, folder, purpose, capacity=capacity, origin_policy=saved)
    arrays = {} if plan.origin is None else plan.origin.weights.unpack()
    for start, spaces, source in _takers(plan, saved):
        theirs = _shape(old, source.spaces)
        for name, own in _shape(plan.job, spaces).items():
            if own != theirs.get(name, own):
                message = f"the weights of {path} don't fit this job: {name} was {theirs.get(name)}, and is {own}"
                raise JobError(message, _KEY)
        arrays |= {start + name: array for name, array in source.weights.unpack().items()}
    return replace(plan, origin=Origin(Weights.pack(0, arrays), _without_optimisers(state)))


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


def _shape(job: Job, spaces: Spaces) -> dict[str, Any]:
    """What must be equal for weights to carry over. The env and its bounds may differ."""
    algorithm = job.algorithm
    shape = {
        "the algorithm": _FAMILIES.get(algorithm.name, algorithm.name if job.replay else "an on-policy one"),
        **{f"network.{key}": getattr(job.network, key) for key in _SHAPING},
        "normalize.observations": job.normalize.observations,
        "normalize.pixels": job.normalize.pixels,
        "the observation": ", ".join(f"{leaf.name} ({leaf.kind}, {leaf.input_shape})" for leaf in spaces.inputs),
        "the action": f"{spaces.action.size} outputs, with choices {spaces.action.sizes}",
    }
    keys = ("critics", "layer_norm", "duelling", "distributional") if job.replay and algorithm.name != "bc" else ()
    return shape | {f"algorithm.{key}": algorithm.model_dump().get(key) for key in keys}


def _without_optimisers(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {key: {} if key == "optimiser" else _without_optimisers(inner) for key, inner in state.items()}
