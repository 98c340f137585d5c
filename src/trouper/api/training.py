"""Checking, training and resuming a job."""

import logging
import os
import re
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from trouper.envs.probe import Purpose
from trouper.errors import JobError
from trouper.runtime.base import Runtime
from trouper.runtime.inline import inline_runtime
from trouper.runtime.launch import already_on_ray, embedded_runtime, existing_runtime
from trouper.spec.draft import Draft, JobLike, job_text
from trouper.spec.job import Job, changed
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.display import display
from trouper.training.hardware import Capacity, asks_for_cuda
from trouper.training.memory import require_memory
from trouper.training.placement import Placement, place
from trouper.training.plan import Plan, make_plan
from trouper.training.resuming import carry_over, check_changes, refitted, saved_stacks, starting_point
from trouper.training.runner import Runner, reason_to_end
from trouper.training.signals import StopRequest, stop_requests
from trouper.training.summary import Result, write_summary
from trouper.training.tally import Tally
from trouper.training.warm_start import starting_plan

__all__ = ["Result", "check", "resume", "train"]

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any] | Iterable[str]


def check(job: JobLike | None, overrides: Overrides = ()) -> str:
    """Validates a job and steps its env. Gives the resolved job as YAML."""
    draft = Draft.of(job).override(overrides)
    with draft.locating():
        plan = starting_plan(given := draft.job(), draft.folder, "check", capacity := Capacity.here(given))
        require_memory(plan)
        return job_text(_placed(plan, capacity)[0].job)


def train(
    job: JobLike | None,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Overrides = (),
    ray: str | None = None,
    progress: bool = True,
) -> Result:
    """Trains a job into a new run folder.

    Args:
        job: A file's path, a recipe's name, a dict, or a `Job`.
        out: The run folder, which must be new or empty. By default, a new one under `runs/`.
        overrides: Keys to replace, as `{"algorithm.lr": 1e-3}` or `["algorithm.lr=1e-3"]`.
        ray: The address of an existing Ray cluster.
        progress: Whether to show progress on standard error.

    Raises:
        JobError: The job or the call is bad, and nothing was trained.
        RunError: The run failed.
        KeyboardInterrupt: After Ctrl-C and a checkpoint. SIGTERM raises `SystemExit` in the same way.
    """
    with stop_requests() as stop, ExitStack() as exits:
        draft = Draft.of(job).override(overrides)
        with draft.locating():
            given = draft.job()

            def planned(purpose: Purpose, capacity: Capacity) -> Plan:
                plan = starting_plan(given, draft.folder, purpose, capacity)
                if out is not None:
                    RunFolder(out).require_unused()
                return plan

            plan, placement, runtime = _prepare(exits, given, planned, ray)
        stop.patient = True
        folder = RunFolder(_new_folder(plan) if out is None else out)
        exits.enter_context(folder.claimed())
        folder.require_unused()  # again, now that no other process can take it
        return _run(plan, placement, runtime, folder, None, stop, progress)


def resume(
    run: str | os.PathLike[str], *, overrides: Overrides = (), ray: str | None = None, progress: bool = True
) -> Result:
    """Goes on from a run's last good checkpoint. Arguments and errors are those of `train`."""
    with stop_requests() as stop, ExitStack() as exits:
        folder = RunFolder.existing(run)
        exits.enter_context(folder.claimed())
        draft = Draft.from_file(folder.job_file)
        trained = draft.job()
        job = draft.override(overrides).job()
        if start := starting_point(folder, job):
            trained = Draft.from_text(start.policy.job, "the checkpoint's job").job()
        with draft.locating():
            check_changes(trained, job := refitted(trained, job))
            if start and (reason := reason_to_end(job, tally := Tally(**start.state["tally"]))):
                key = reason if reason == "steps" else f"stop.{reason}"
                if not reason_to_end(trained, tally):
                    raise JobError(f"at step {tally.env_steps:,}, this run is past that already; raise {key}", (key,))
                log.warning(f"this run is complete at step {tally.env_steps:,}; raise {key} to go on")
                return write_summary(folder, job, tally, start.policy, "succeeded", reason)

            def planned(purpose: Purpose, capacity: Capacity) -> Plan:
                if not start:
                    return starting_plan(job, None, purpose, capacity)
                carry_over(
                    start, trained, plan := make_plan(job, None, purpose, saved_stacks(start), capacity, start.policy)
                )
                return plan

            plan, placement, runtime = _prepare(exits, job, planned, ray)
        stop.patient = True
        env_steps = start.policy.env_steps if start else 0
        try:
            folder.rewind(env_steps)
            folder.add_event("resumed", env_steps=env_steps)
        except OSError as error:
            raise folder.unwritable(error) from None
        return _run(plan, placement, runtime, folder, start, stop, progress)


def _prepare(
    exits: ExitStack, job: Job, planned: Callable[[Purpose, Capacity], Plan], address: str | None
) -> tuple[Plan, Placement, Runtime]:
    """An existing cluster is joined first, since its GPUs decide the devices. An embedded one is started last."""
    if job.resources.actors == 0:
        if address:
            raise JobError("resources.actors is 0, which runs without Ray; raise it, or leave out --ray")
        plan = planned("here", capacity := Capacity.here(job))
        exits.callback(plan.sources.release)
        require_memory(plan)
        if plan.job.evaluation and plan.sources.own.own_process:
            plan.sources.own.require_portable()
        return *_placed(plan, capacity), exits.enter_context(inline_runtime())
    cluster = exits.enter_context(existing_runtime(address)) if address or already_on_ray() else None
    if cluster:
        gpus = (
            cluster.gpus(usable=not asks_for_cuda(job)) if job.resources.device == "auto" or asks_for_cuda(job) else 0
        )
        capacity = Capacity(cluster.cpus(), gpus, cluster=True)
    else:
        capacity = Capacity.here(job)
    plan = planned("elsewhere", capacity)
    for source in plan.sources.distinct:
        source.require_portable()
    require_memory(plan, cluster.memories() if cluster else None)
    plan, placement = _placed(plan, capacity)
    workers = placement.actors + job.resources.learners + len(plan.replay_shards) + 1
    return (
        plan,
        placement,
        cluster or exits.enter_context(embedded_runtime(workers, capacity.gpus, plan.bytes_in_flight)),
    )


def _placed(plan: Plan, capacity: Capacity) -> tuple[Plan, Placement]:
    placement = place(plan, capacity)
    actors = 0 if plan.job.resources.actors == 0 else max(1, placement.actors)
    return replace(plan, job=changed(plan.job, "resources", actors=actors)), placement


def _run(
    plan: Plan,
    placement: Placement,
    runtime: Runtime,
    folder: RunFolder,
    start: Checkpoint | None,
    stop: StopRequest,
    progress: bool,
) -> Result:
    resources = plan.job.resources
    where = f"{placement.actors} actor{'s' * (placement.actors != 1)}" if resources.actors else "one process"
    where += f", {resources.learners} learners" * (resources.learners > 1) + ", cuda" * (resources.device == "cuda")
    title = f"{plan.job.algorithm.name} on {plan.job.env.name}, {where}, into {folder.path}"
    with ExitStack() as exits:
        watch = exits.enter_context(display(title)) if progress else lambda _: None
        runner = Runner(plan, placement, folder, start, stop, watch)
        try:
            return runner.run(runtime)
        except KeyboardInterrupt:
            if steps := folder.checkpoints.steps():
                log.warning(f"saved at step {steps[-1]:,}; go on with: trouper resume {shlex.quote(str(folder.path))}")
            raise


def _new_folder(plan: Plan) -> Path:
    algorithm, env = (re.sub(r"[^\w.-]+", "-", part.name)[:60] for part in (plan.job.algorithm, plan.job.env))
    stem = f"runs/{algorithm}-{env}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        path = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise JobError(f"can't make {path}: {error.strerror}; choose a folder with --out") from None
        break
    return path
