"""What a resume starts from, and what it may change."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trouper.arrays import mapped
from trouper.errors import JobError, Key, dotted
from trouper.objects import is_from_caller
from trouper.spaces import Stacks
from trouper.spec.job import Job, changed
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.training.plan import Plan
from trouper.training.saved_runs import relocated

log = logging.getLogger(__name__)

MAY_CHANGE = (
    "steps",
    "stop",
    "resources",
    "evaluation",
    "callbacks",
    "tracking",
    "checkpoint",
    "module_paths",
    "rollout.timeout_s",
    "replay.save",
    "rollout.shards.N.device",
)


def retunable(job: Job) -> list[str]:
    """Gives the keys that a run which continues from this `configured` job may change."""
    return [f"algorithm.{key}" for key in job.algorithm.retunable_keys()]


def starting_point(folder: RunFolder, job: Job) -> Checkpoint | None:
    """The last good checkpoint. None only for a run that is known to have died before its first."""
    if folder.never_saved:
        log.warning("this run has not reached its first checkpoint, so it starts again from step 0")
        return None
    start = folder.checkpoints.latest(needs_replay=bool(job.replay and job.replay.save))
    return replace(start, policy=relocated(start.policy, folder))


def check_changes(before: Job, after: Job, retuning: bool = False) -> None:
    """Refuses a job that differs from the one that was trained, except where that is allowed."""
    tunable = retunable(before)
    allowed = (*MAY_CHANGE, *tunable, "continue_from") if retuning else MAY_CHANGE
    for key, old, new in differences(_as_data(before), _as_data(after)):
        if key[0] not in allowed and dotted(key[:2]) not in allowed:
            cure = "add --out DIR to branch off" if dotted(key[:2]) in tunable else "train a new run"
            raise JobError(
                f"{'continue_from' if retuning else 'a resume'} can't change {dotted(key)} (from {old!r:.40} to "
                f"{new!r:.40}); {cure} for that. It can change: {', '.join(allowed)}",
                key,
            )


def refitted(before: Job, after: Job) -> Job:
    """The graphs that were chosen for one learner are chosen anew for several."""
    old, new = before.resources, after.resources
    return (
        changed(after, "resources", graphs="auto")
        if old.graphs and new.graphs is True and old.learners < new.learners
        else after
    )


def _as_data(job: Job) -> dict[str, Any]:
    """Without the groups' devices."""
    data = job.model_dump()
    if isinstance(groups := data["rollout"]["shards"], list):
        data["rollout"]["shards"] = {i: {**group, "device": None} for i, group in enumerate(groups)}
    return data


def saved_stacks(checkpoint: Checkpoint | None) -> Stacks | None:
    """How the rows of the checkpoint's replay are laid out, if it has one."""
    if not (checkpoint and checkpoint.segments and "replay" in checkpoint.state):
        return None
    return Stacks(**checkpoint.state["replay"]["stacks"])


def carry_over(checkpoint: Checkpoint, before: Job, plan: Plan) -> None:
    """Checks that the env is still the one that was trained on, and notes what will change the result."""
    plan.require_spaces(checkpoint.policy)
    if before.evaluation:  # The first release didn't note how its best checkpoint was scored.
        checkpoint.state["tally"].setdefault("best_protocol", before.evaluation.protocol)
    for key, old, new in differences(_what_rounds(before), _what_rounds(plan.job)):
        reason = f"{dotted(key)} went from {old} to {new}"
        log.warning(f"this resume is not exact: {reason}")
        checkpoint.state["tally"]["inexact"].append(f"at step {checkpoint.policy.env_steps}: {reason}")


def _what_rounds(job: Job) -> dict[str, Any]:
    """The keys that may change, and yet change how sums are rounded."""
    resources = job.resources.model_dump(include={"threads", "device", "precision", "graphs", "kernels", "learners"})
    groups = {i: {"device": group.device} for i, group in enumerate(job.rollout.groups)}
    return {"resources": resources, "rollout": {"shards": groups}}


def differences(old: Any, new: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    """What came from the caller may be given again in any form. The provenance tells whether it is the same."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), (*key, name))
    elif isinstance(old, list | tuple) and type(old) is type(new) and len(old) == len(new) and _has_objects(old):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*key, index))
    elif is_from_caller(old) and new is not None:
        return
    elif old != new and repr(old) != repr(new):  # NaN, which an env's kwargs may hold, differs from itself
        yield key, old, new


def _has_objects(items: Any) -> bool:
    found: list[bool] = []
    mapped(lambda part: found.append(is_from_caller(part)), items)
    return any(found)
