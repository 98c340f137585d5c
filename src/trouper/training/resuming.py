"""What a resume starts from, and what it may change."""

import logging
from collections.abc import Iterator
from typing import Any

from trouper.errors import JobError, Key
from trouper.spaces import Stacks
from trouper.spec.explain import dotted
from trouper.spec.job import Job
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
)


def starting_point(folder: RunFolder, job: Job) -> Checkpoint | None:
    """The last good checkpoint. None only for a run that is known to have died before its first."""
    if not folder.checkpoints.steps() and folder.events("started") and not folder.events("checkpoint"):
        log.warning("this run ended before its first checkpoint, so it starts again from step 0")
        return None
    return folder.checkpoints.latest(needs_replay=bool(job.replay and job.replay.save))


def check_changes(before: Job, after: Job) -> None:
    """Refuses a job that differs from the one that was trained, except where that is allowed."""
    for key, old, new in _differences(before.model_dump(), after.model_dump(), ()):
        if key[0] not in MAY_CHANGE and dotted(key) not in MAY_CHANGE:
            raise JobError(
                f"a resume can't change {dotted(key)} (from {old!r:.40} to {new!r:.40}); train a new run for "
                f"that. It can change: {', '.join(MAY_CHANGE)}",
                key,
            )


def saved_stacks(checkpoint: Checkpoint | None) -> Stacks | None:
    """How the rows of the checkpoint's replay are laid out, if it has one."""
    return Stacks(**checkpoint.state["replay"]["stacks"]) if checkpoint and checkpoint.segments else None


def carry_over(checkpoint: Checkpoint, before: Job, plan: Plan) -> None:
    """Checks that the env is still the one that was trained on, and notes what will change the result."""
    plan.require_spaces(checkpoint.policy.spaces)
    if before.resources.threads != plan.job.resources.threads:
        reason = f"resources.threads went from {before.resources.threads} to {plan.job.resources.threads}"
        log.warning(f"this resume is not exact: {reason}")
        checkpoint.state["tally"]["inexact"].append(f"at step {checkpoint.policy.env_steps}: {reason}")


def _differences(old: Any, new: Any, key: Key) -> Iterator[tuple[Key, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), (*key, name))
    elif old != new and repr(old) != repr(new):  # NaN, which an env's kwargs may hold, differs from itself
        yield key, old, new
