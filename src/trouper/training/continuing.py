"""`continue_from`: a new run that takes up the whole of another's checkpoint, perhaps with other settings."""

import os
from dataclasses import asdict, replace
from pathlib import Path

from trouper.envs.probe import Purpose
from trouper.errors import JobError, RunError
from trouper.spec.data_paths import with_absolute_paths
from trouper.spec.draft import job_text
from trouper.spec.job import Job, changed
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.training.choosing import with_algorithm_of
from trouper.training.configuring import SHIPPED, configured_like
from trouper.training.counters import Counters
from trouper.training.hardware import Capacity
from trouper.training.plan import Parent, Plan, make_plan
from trouper.training.resuming import carry_over, check_changes, saved_stacks
from trouper.training.runner import reason_to_end
from trouper.training.saved_runs import SavedRun, is_on_the_hub
from trouper.training.warm_start import shaped_like

_KEY = ("continue_from",)


def continuing_plan(
    job: Job, folder: Path | None, purpose: Purpose, capacity: Capacity, fetched: RunFolder | None = None
) -> Plan:
    """`fetched` is a copy of the earlier run, where the job service has made one."""
    wanted = job.continue_from
    assert wanted
    try:
        run = SavedRun(wanted.run, fetched, trusted=True) if fetched else SavedRun.named_by(wanted, folder)
        saved = run.policy(wanted.checkpoint)
        start = replace(run.folder.checkpoints.whole(saved.env_steps), policy=saved)
    except (JobError, RunError) as error:
        raise JobError(f"continue_from: {error}", _KEY) from None
    if start.state.get("env_calls") and is_on_the_hub(run.name) and not run.trusted:
        raise JobError(f"{run.name} would call methods of its envs. If you trust its author, add --trust-code", _KEY)
    old = with_absolute_paths(run.draft(saved).job(), None) if folder != SHIPPED else run.draft(saved).job()
    job = with_algorithm_of(job, old, with_keys=True)
    job = job.model_copy(update={"env": job.env.defaulting(isolated=old.env.isolated)})
    job = changed(shaped_like(job, old), "network", init_from=old.network.init_from)
    if job.league and old.league:
        left_out = {"scheme", "average"} - job.league.model_fields_set
        job = changed(job, "league", **{key: getattr(old.league, key) for key in left_out})
    # The step is written down, as it is for `network.init_from`.
    pinned = wanted.model_copy(update={"run": run.name, "checkpoint": saved.env_steps})
    job = job.model_copy(update={"continue_from": pinned})
    if job.dataset and not start.segments:
        message = f"{run.name} holds no replay, and so no dataset; start from its weights with network.init_from"
        raise JobError(message, _KEY)
    plan = make_plan(job, folder, purpose, saved_stacks(start), capacity, saved)
    old = configured_like(old, plan.job, folder)
    check_changes(old, plan.job, retuning=True)
    carry_over(start, old, plan)
    if reason := reason_to_end(job, Counters(**start.state["tally"])):
        key = reason if reason == "steps" else f"stop.{reason}"
        raise JobError(f"at step {saved.env_steps:,}, {run.name} is past this job's end; raise {key}", _KEY)
    return replace(plan, parent=Parent(run.folder, start))


def take_over(plan: Plan, folder: RunFolder) -> Checkpoint:
    """Makes the parent's checkpoint the folder's own first one, so the run no longer depends on the parent."""
    assert plan.parent
    theirs = plan.parent.checkpoint
    counters = asdict(Counters(**theirs.state["tally"]).for_a_branch())
    policy = replace(theirs.policy, job=job_text(plan.job), best_step=None, run_folder=os.path.abspath(folder.path))
    folder.copy_from(
        plan.parent.folder, start := Checkpoint(policy, theirs.state | {"tally": counters}, theirs.segments)
    )
    return start
