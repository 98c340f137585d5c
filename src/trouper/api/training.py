"""Checking, training and resuming a job."""

import importlib
import logging
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trouper.api.policy import current_policy
from trouper.api.watchers import Watchers, require_trackers
from trouper.envs.probe import Purpose
from trouper.errors import JobError
from trouper.machine import torch_defaults
from trouper.objects import is_from_caller, label_of
from trouper.runtime.base import Runtime
from trouper.runtime.inline import inline_runtime
from trouper.runtime.launch import already_on_ray, embedded_runtime, existing_runtime
from trouper.spec.draft import Draft, JobLike, Overrides, job_text
from trouper.spec.job import Job, changed
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.observer import Audience, Observer
from trouper.training.allowance import Allowance
from trouper.training.callback_runner import has_failed_call
from trouper.training.choosing import with_algorithm_of
from trouper.training.configuring import configured, configured_like
from trouper.training.continuing import continuing_plan, take_over
from trouper.training.counters import Counters
from trouper.training.examining import examined, start_examining
from trouper.training.hardware import Capacity, asks_for_cuda, may_use_a_gpu
from trouper.training.memory import require_memory
from trouper.training.placement import Placement, is_too_short_for_ray, place
from trouper.training.plan import Plan, make_plan
from trouper.training.resuming import carry_over, check_changes, refitted, saved_stacks, starting_point
from trouper.training.runner import Runner, reason_to_end
from trouper.training.saved_runs import RunLike, SavedRun, is_on_the_hub
from trouper.training.signals import StopRequest, stop_requests
from trouper.training.summary import Result, write_summary
from trouper.training.warm_start import warm_plan
from trouper.units import format_count

if TYPE_CHECKING:
    from trouper.runtime.cluster import RayRuntime

__all__ = ["Launch", "Result", "check", "rehearse", "resume", "resume_folder", "train", "train_draft"]

log = logging.getLogger(__name__)

Callbacks = Sequence[Any] | Any | None


def check(job: JobLike | None, overrides: Overrides = ()) -> str:
    """Validates a job and steps its env. Gives the resolved job as YAML."""
    draft = Draft.of(job).override(overrides)
    with draft.locating():
        return job_text(rehearse(draft.job(), draft.folder, "check").job)


def rehearse(
    job: Job, folder: Path | None, purpose: Purpose, capacity: Capacity | None = None, nodes: list[int] | None = None
) -> Plan:
    """Makes every check that training would, for this machine or for a cluster with nodes of these bytes."""
    require_trackers(job)
    plan = _starting_plan(job, folder, purpose, capacity := capacity or Capacity.here(job))
    require_memory(plan, nodes)
    return _placed(examined(plan), capacity)[0]


def _is_process_undisturbed() -> bool:
    """Whether nothing of the caller's can change torch's settings, or draw from its generator, during a run."""
    return "torch" not in sys.modules and threading.active_count() == 1


@dataclass(frozen=True)
class Launch:
    """Where a run trains, and who watches it."""

    ray: str | None = None
    progress: bool = True
    metrics: str | None = None
    observer: Observer = field(default_factory=Observer)
    name: str | None = None  # of a submitted job, whose folder means nothing to its user
    most_cpus: int | None = None  # for `actors: auto`
    allowance: Allowance | None = None  # of a submitted job
    parent: RunFolder | None = None  # a copy of the submitted job that it continues from
    may_train_here: bool = field(default_factory=_is_process_undisturbed)  # for `actors: auto`


def train(
    job: JobLike | None,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Overrides = (),
    callbacks: Callbacks = None,
    ray: str | None = None,
    progress: bool = True,
    metrics: str | None = None,
) -> Result:
    """Trains a job into a new run folder.

    Args:
        job: A file's path, a recipe's name, a dict, or a `Job`.
        out: The run folder, which must be new or empty. By default, a new one under `runs/`.
        overrides: Keys to replace, as `{"algorithm.lr": 1e-3}` or `["algorithm.lr=1e-3"]`.
        callbacks: Objects or functions to call between rounds, after those that the job names.
        ray: The address of an existing Ray cluster.
        progress: Whether to show progress on standard error.
        metrics: The HOST:PORT at which to serve Prometheus metrics.

    Raises:
        JobError: The job or the call is bad, and nothing was trained.
        RunError: The run failed.
        KeyboardInterrupt: After Ctrl-C and a checkpoint. SIGTERM raises `SystemExit` in the same way.
    """
    return train_draft(Draft.of(job).override(overrides).add_callbacks(callbacks), out, Launch(ray, progress, metrics))


def resume(
    run: RunLike,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Overrides = (),
    callbacks: Callbacks = None,
    ray: str | None = None,
    progress: bool = True,
    metrics: str | None = None,
    trust_code: bool = False,
) -> Result:
    """Goes on from a run's last good checkpoint. Other arguments and the errors are those of `train`.

    Args:
        run: A run folder, or hf://OWNER/NAME.
        out: A new run folder to go on in, where the overrides may retune the algorithm. A Hub's run always gets one.
        overrides: They also give again any Python object that the job had, such as `{"env.factory": make}`.
        callbacks: They take the place of those that were passed to `train`.
        trust_code: Lets a run from the Hub or from someone else use the code, files and variables that its job names.
    """
    launch = Launch(ray, progress, metrics)
    if out is None and not is_on_the_hub(run):
        return resume_folder(RunFolder.existing(run), overrides, launch, None, trust_code, callbacks)
    parent = SavedRun.open(run, trust_code)
    draft = parent.draft(saved := parent.policy(None))
    draft.override({"continue_from": {"run": parent.name, "trust_code": trust_code}, "stop.at_step": None})
    if is_on_the_hub(run):
        draft.override({"tracking.wandb": False, "resources": {}})
    parent.require_consent(saved, draft.override(overrides).add_callbacks(callbacks, replacing=True).job())
    return train_draft(draft, out, launch)


def train_draft(draft: Draft, out: str | os.PathLike[str] | None, launch: Launch) -> Result:
    with stop_requests() as stop, torch_defaults(), ExitStack() as exits:
        with draft.locating():
            given = draft.job()

            def planned(purpose: Purpose, capacity: Capacity) -> Plan:
                plan = _starting_plan(given, draft.folder, purpose, capacity, launch.parent)
                if out is not None:
                    RunFolder(out).require_unused()
                return plan

            watchers = exits.enter_context(Watchers(given, launch.progress, launch.metrics))
            plan, placement, runtime = prepare(exits, given, planned, launch)
        stop.patient = True
        folder = RunFolder(_new_folder(plan) if out is None else out)
        exits.enter_context(folder.claimed())
        folder.require_unused()  # again, now that no other process can take it
        return _run(plan, placement, runtime, folder, None, stop, watchers, launch)


def resume_folder(
    folder: RunFolder,
    overrides: Overrides,
    launch: Launch,
    home: Path | None = None,
    trust_code: bool = True,
    callbacks: Callbacks = None,
) -> Result:
    """`home` is the folder that the job's relative paths start from, if that isn't the working folder."""
    with stop_requests() as stop, torch_defaults(), ExitStack() as exits:
        exits.enter_context(folder.claimed())
        draft = Draft.from_file(folder.job_file)
        trained = draft.job()
        source, trained_in = SavedRun(str(folder.path), folder, trust_code), folder.provenance().get("run_folder")
        draft.override({"module_paths": source.module_paths(trained, trained_in)}).override(overrides)
        job = draft.add_callbacks(callbacks, replacing=True).job()
        job = with_algorithm_of(job, trained, with_keys=True)
        source.untrusted(trained, trained_in).refuse_any_in(job)
        if start := starting_point(folder, job):
            trained = Draft.from_text(start.policy.job, "the checkpoint's job").job()
        with draft.locating():
            if trained.algorithm.name == job.algorithm.name or is_from_caller(trained.algorithm.name):
                job = configured(job, home)
                trained = configured_like(trained, job, home)
            check_changes(trained, job := refitted(trained, job))
            if start and (reason := reason_to_end(job, counters := Counters(**start.state["tally"]))):
                key = reason if reason == "steps" else f"stop.{reason}"
                if not reason_to_end(trained, counters):
                    raise JobError(
                        f"at step {counters.env_steps:,}, this run is past that already; raise {key}", (key,)
                    )
                if not has_failed_call(start.state.get("callbacks")):
                    log.warning(f"this run is complete at step {counters.env_steps:,}; raise {key} to go on")
                    return write_summary(folder, job, counters, start.policy, "succeeded", reason)

            def planned(purpose: Purpose, capacity: Capacity) -> Plan:
                if not start:
                    return _starting_plan(job, home, purpose, capacity)
                carry_over(
                    start, trained, plan := make_plan(job, home, purpose, saved_stacks(start), capacity, start.policy)
                )
                return plan

            watchers = exits.enter_context(Watchers(job, launch.progress, launch.metrics))
            plan, placement, runtime = prepare(exits, job, planned, launch)
        stop.patient = True
        env_steps = start.policy.env_steps if start else 0
        try:
            folder.rewind(env_steps)
            folder.add_event("resumed", env_steps=env_steps)
        except OSError as error:
            raise folder.unwritable(error) from None
        return _run(plan, placement, runtime, folder, start, stop, watchers, launch)


def _starting_plan(
    job: Job, folder: Path | None, purpose: Purpose, capacity: Capacity, parent: RunFolder | None = None
) -> Plan:
    """For a run that has no checkpoint yet."""
    if job.continue_from:
        return continuing_plan(job, folder, purpose, capacity, parent)
    if job.network.init_from:
        return warm_plan(job, folder, purpose, capacity)
    return make_plan(job, folder, purpose, capacity=capacity)


def prepare(
    exits: ExitStack, job: Job, planned: Callable[[Purpose, Capacity], Plan], launch: Launch
) -> tuple[Plan, Placement, Runtime]:
    """An existing cluster is joined first, since its GPUs decide the devices. An embedded one is started last."""
    if job.resources.actors == 0:
        if launch.ray:
            raise JobError("resources.actors is 0, which runs without Ray; raise it, or leave out --ray")
        plan = planned("here", capacity := Capacity.here(job))
        exits.callback(plan.sources.release)
        require_memory(plan)
        if plan.job.evaluation and plan.sources.evaluated.own_process:
            plan.sources.evaluated.require_portable()
        return _in_one_process(exits, plan, capacity)
    cluster = exits.enter_context(existing_runtime(launch.ray)) if launch.ray or already_on_ray() else None
    capacity = _capacity_of(cluster, job) if cluster else Capacity.here(job)
    capacity = replace(capacity, most_actors=launch.most_cpus or capacity.most_actors, is_shared=bool(launch.allowance))
    plan = planned("elsewhere", capacity)
    for source in plan.sources.distinct:
        source.require_portable()
    plan.learner.algorithm.code.objects.require_portable()
    require_memory(plan, cluster.memories() if cluster else None)
    may_skip_ray = job.resources.actors == "auto" and launch.may_train_here and not (cluster or launch.name)
    if may_skip_ray and is_too_short_for_ray(plan):
        # The saved job keeps the number that Ray would have had, since a resume may be long.
        return _in_one_process(exits, _placed(plan, capacity)[0], capacity)
    finish_examining = start_examining(plan, exits)
    plan, placement = _placed(plan, capacity)
    workers = placement.actors + job.resources.learners + len(plan.replay_shards) + bool(plan.inference) + 1
    runtime = cluster or exits.enter_context(embedded_runtime(workers, capacity.gpus, plan.bytes_in_flight))
    return finish_examining(plan), placement, runtime


def _capacity_of(cluster: "RayRuntime", job: Job) -> Capacity:
    """A job that asks for CUDA is given the declared GPUs, and its workers say why if they can't use them."""
    unusable = cluster.why_no_gpu() if job.resources.device == "auto" and not asks_for_cuda(job) else ""
    gpus = cluster.gpus() if may_use_a_gpu(job) and not unusable else 0
    return Capacity(cluster.cpus(), gpus, cluster=True, unusable=unusable)


def _in_one_process(exits: ExitStack, plan: Plan, capacity: Capacity) -> tuple[Plan, Placement, Runtime]:
    finish_examining = start_examining(plan, exits)
    placement = place(replace(plan, job=changed(plan.job, "resources", actors=0)), capacity)
    importlib.import_module("trouper.learner.learner")  # which takes seconds, while the examination goes on
    return finish_examining(plan), placement, exits.enter_context(inline_runtime())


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
    watchers: Watchers,
    launch: Launch,
) -> Result:
    try:
        start = take_over(plan, folder) if plan.parent else start
    except OSError as error:
        raise folder.unwritable(error) from None
    resources = plan.job.resources
    where = format_count(placement.actors, "actor") if placement.is_on_ray else "one process"
    if launch.allowance and placement.actors > 1:
        where = f"up to {where}"
    where += f", {resources.learners} learners" * (resources.learners > 1) + ", cuda" * (resources.device == "cuda")
    title = f"{label_of(plan.job.algorithm.name)} on {label_of(plan.job.env.name)}, {where}, into {folder.path}"
    with watchers.observing(plan.job, folder, launch.name or folder.path.name, title) as observers:
        audience = Audience(*observers, launch.observer)
        make_policy = partial(current_policy, plan.job.objects)
        runner = Runner(plan, placement, folder, start, stop, audience, make_policy, launch.allowance)
        try:
            return runner.run(runtime)
        except KeyboardInterrupt:
            if (steps := folder.checkpoints.steps()) and not launch.name:
                log.warning(f"saved at step {steps[-1]:,}; go on with: trouper resume {shlex.quote(str(folder.path))}")
            raise


def _new_folder(plan: Plan) -> Path:
    algorithm, env = (re.sub(r"[^\w.-]+", "-", label_of(part.name))[:60] for part in (plan.job.algorithm, plan.job.env))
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
