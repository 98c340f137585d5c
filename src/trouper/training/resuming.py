"""What a resume starts from, and what it may change."""

import logging
from collections.abc import Iterator
from typing import Any

from trouper.errors import JobError, Key
from trouper.spaces import Stacks
from trouper.spec.explain import dotted
from trouper.spec.job import Job, changed
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.training.plan import Plan

log = logging.getLogger(__name__)

MAY_CHANGE = (
    "steps",
    "stop",
    "resources",
    "evaluation",
    "tracking",
    "checkpoint",
    "module_paths",
    "rollout.timeout_s",
    "replay.save",
    "rollout.shards.N.device",
)


def starting_point(folder: RunFolder, job: Job) -> Checkpoint | None:
    """The last good checkpoint. None only for a run that is known to have died before its first."""
    if folder.never_saved:
        log.warning("this run has not reached its first checkpoint, so it starts again from step 0")
        return None
    return folder.checkpoints.latest(needs_replay=bool(job.replay and job.replay.save))


def check_changes(before: Job, after: Job) -> None:
    """Refuses a job that differs from the one that was trained, except where that is allowed."""
    for key, old, new in _differences(_as_data(before), _as_data(after), ()):
        if key[0] not in MAY_CHANGE and dotted(key) not in MAY_CHANGE:
            raise JobError(
                f"a resume can't change {dotted(key)} (from {old!r:.40} to {new!r:.40}); train a new run for "
                f"that. It can change: {', '.join(MAY_CHANGE)}",
                key,
            )


def refitted(before: Job, after: Job) -> Job:
    """The graphs that were chosen for one learner are chosen anew for several."""
    old, new = before.resources, after.resources
    return (
        changed(after, "resources", graphs="auto")
        if old.graphs and new.graphs and old.learners < new.learners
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
    return Stacks(**checkpoint.state["replay"]["stacks"]) if checkpoint and checkpoint.segments else None


def carry_over(checkpoint: Checkpoint, before: Job, plan: Plan) -> None:
    """Checks that the env is still the one that was trained on, and notes what will change the result."""
    plan.require_spaces(checkpoint.policy)
    for key, old, new in _differences(_what_rounds(before), _what_rounds(plan.job), ()):
        reason = f"{dotted(key)} went from {old} to {new}"
        log.warning(f"this resume is not exact: {reason}")
        checkpoint.state["tally"]["inexact"].append(f"at step {checkpoint.policy.env_steps}: {reason}")


def _what_rounds(job: Job) -> dict[str, Any]:
    """The keys that may change, and yet change how sums are rounded."""
    resources = job.resources.model_dump(include={"threads", "device", "precision", "graphs", "learners"})
    groups = {i: {"device": group.device} for i, group in enumerate(job.rollout.groups)}
    return {"resources": resources, "rollout": {"shards": groups}}


def _differences(old: Any, new: Any, key: Key) -> Iterator[tuple[Key, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), (*key, name))
    elif old != new and repr(old) != repr(new):  # NaN, which an env's kwargs may hold, differs from itself
        yield key, old, new
