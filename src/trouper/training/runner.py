"""The training loop: rounds, and between them the rows, evaluations and checkpoints."""

import copy
import logging
import time
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from trouper.errors import GPU, EvaluationFailed, RetryableError, RunError
from trouper.experience import RECENT_EPISODES
from trouper.runtime.base import Process, Runtime
from trouper.secrecy import Secrets
from trouper.spec.draft import job_text
from trouper.spec.job import Job
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.observer import Observer
from trouper.training.allowance import Allowance
from trouper.training.callback_runner import CallbackRunner, PolicyMaker, has_failed_call
from trouper.training.consent import remember_as_own
from trouper.training.counters import Counters
from trouper.training.diagnosis import Diagnoser
from trouper.training.evaluator import Evaluator
from trouper.training.incidents import Incidents
from trouper.training.orders import ORDERS
from trouper.training.placement import Placement
from trouper.training.plan import Plan
from trouper.training.progress import ProgressMeter
from trouper.training.resuming import starting_point
from trouper.training.saver import Saver
from trouper.training.signals import StopRequest
from trouper.training.summary import Result, write_summary
from trouper.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)

_STATE_SECONDS = 10.0  # that a stop waits for the workers' state, before it saves the one in memory


class _NodeLeaving(Exception):
    """The run has been saved, so that its workers can start anew on the nodes that stay."""


def reason_to_end(job: Job, counters: Counters) -> str | None:
    goal, minutes, mean_return = job.stop.mean_return, job.stop.minutes, counters.mean_return
    if goal is not None and mean_return is not None and counters.episodes >= RECENT_EPISODES and mean_return >= goal:
        return "mean_return"
    goal, is_comparable = job.stop.eval_return, job.evaluation and job.evaluation.protocol == counters.best_protocol
    if goal is not None and is_comparable and counters.eval_return is not None and counters.eval_return >= goal:
        return "eval_return"
    if counters.env_steps >= job.steps:
        return "steps"
    if job.stop.at_step and counters.env_steps >= job.stop.at_step:
        return "at_step"
    return "minutes" if minutes and counters.seconds >= 60 * minutes else None


class Runner:
    """Takes a run from its start or a checkpoint to its end, going back to a checkpoint whenever it must."""

    _counters: Counters
    _start: Checkpoint | None  # until the workers have it
    _saver: Saver
    _finished_version: int  # of the weights after the last round whose evaluation and row are done too

    def __init__(
        self,
        plan: Plan,
        placement: Placement,
        folder: RunFolder,
        start: Checkpoint | None,
        stop: StopRequest,
        observer: Observer,
        make_policy: PolicyMaker,
        allowance: Allowance | None = None,
    ) -> None:
        self._plan, self._job, self._folder, self._stop, self._observer = plan, plan.job, folder, stop, observer
        self._placement, self._allowance = placement, allowance
        self._take_up(start)
        assert plan.inputs
        self._inputs, self._evaluator = plan.inputs, Evaluator(plan, folder)
        self._incidents = Incidents(folder, stop, self._counters.inexact, observer, plan.inputs)
        self._callbacks = CallbackRunner(plan, folder.path, self._incidents, make_policy)
        self._meter, self._diagnoser = ProgressMeter(plan.job, observer), Diagnoser(plan, folder)
        self._silent_info_keys = set(() if isinstance(keys := plan.job.tracking.info, bool) else keys)

    def run(self, runtime: Runtime) -> Result:
        """Raises `KeyboardInterrupt` or `RunError`, once the folder says so too."""
        try:
            self._folder.secrets = Secrets(data=self._job.model_dump())
            self._folder.write_job(job_text(self._job))
            remember_as_own(self._job, self._folder)
            self._incidents.started("runner", Process.current())
            self._compare_provenance()
            self._folder.sync_logs()  # which is how a resume knows that there has been no checkpoint
            with self._meter.watching():
                return self._end("succeeded", self._attempt_until_done(runtime))
        except KeyboardInterrupt:
            self._end("interrupted", None)
            raise
        except Exception as error:
            failure = self._folder.unwritable(error) if isinstance(error, OSError) else error
            with suppress(OSError):
                self._end("failed", str(failure))
            raise failure from error.__cause__
        finally:
            self._callbacks.leave(self._saver.on_disk, self._saver.callbacks_on_disk)

    def _compare_provenance(self) -> None:
        counters, provenance = self._counters, self._inputs.provenance
        counters.inexact += [reason for reason in self._plan.inexact if reason not in counters.inexact]
        if self._start:
            self._incidents.at(counters.env_steps, counters.seconds)
            self._incidents.rebuilt(provenance.changes_since(counters.provenance))
            provenance.cpu = counters.provenance["cpu"] if counters.provenance else None
        self._folder.write_provenance(self._inputs.record())

    def _attempt_until_done(self, runtime: Runtime) -> str:
        while True:
            try:
                return self._attempt(runtime)
            except _NodeLeaving:
                self._incidents.evacuated()
            except RetryableError as failure:
                self._stop.raise_if_made()  # A scheduler may have signalled the workers too.
                if failure.culprit == GPU and not self._placement.is_on_ray:
                    raise RunError(f"{failure}. Only a new process can use it again; run `trouper resume`") from None
                self._incidents.record_retry(failure, "going back to the last checkpoint")
            self._roll_back(runtime)

    def _attempt(self, runtime: Runtime) -> str:
        folder, incidents = self._folder, self._incidents
        incidents.at(self._counters.env_steps, self._counters.seconds)
        self._summarise("running")
        self._observer.begin(self._counters.env_steps)
        workers = WorkerGroup(self._plan, self._placement, runtime, folder.checkpoints, incidents, self._allowance)
        with closing(workers):
            with self._stop.interruptible():
                workers.assemble()
                workers.begin(self._start)
                self._callbacks.begin(workers, self._counters, self._saver.callbacks_on_disk)
            self._start, is_repeating = None, has_failed_call(self._saver.callbacks_on_disk)
            self._finished_version = workers.version
            first_counters = copy.deepcopy(self._counters)
            try:
                reason = self._reason_to_end() if is_repeating else self._callbacks.stop_reason
                reason = reason or self._train(workers)
            except (KeyboardInterrupt, RetryableError):
                if self._stop.wants_checkpoint:
                    self._save_last_round(workers, first_counters)
                raise
            self._callbacks.end()
            return reason

    def _roll_back(self, runtime: Runtime) -> None:
        """Every worker starts anew, so none is left with a call from after the checkpoint."""
        runtime.stop()
        self._take_up(starting_point(self._folder, self._job))
        self._counters.inexact = self._incidents.inexact
        self._folder.rewind(self._counters.env_steps)

    def _take_up(self, start: Checkpoint | None) -> None:
        self._start, self._saver = start, Saver(self._plan, self._folder, start)
        self._counters = Counters(**start.state["tally"]) if start else Counters()

    def _train(self, workers: WorkerGroup) -> str:
        job, counters, callbacks = self._job, self._counters, self._callbacks
        order = ORDERS[job.rollout.order](workers, self._plan.shards, job.rollout.lag)
        warm, clock = False, time.perf_counter()
        while True:
            before = counters.env_steps
            with self._stop.interruptible():
                report = order.run_round()
            previous, clock = clock, time.perf_counter()
            rates = counters.add(report, clock - previous, warm, workers.hosts.by_shard)
            self._meter.add(rates, clock - previous)
            self._incidents.at(counters.env_steps, counters.seconds)
            warm, self._meter.ratings = warm or report.updates > 0, report.ratings or self._meter.ratings
            if not counters.env_steps:  # A large dataset takes many rounds, and there is nothing to save yet.
                self._stop.raise_if_made()
            if not report.env_steps:  # Every env spent the round on resetting, or on the dataset.
                continue
            with self._stop.interruptible():
                callbacks.after_round(report.totals, rates, report.episodes.returns)
            scores = self._evaluate_if_due(workers, before)
            reason = self._reason_to_end()
            if reason or scores or counters.row_is_due:
                self._log(row := counters.take_row() | scores)
                self._diagnoser.check(counters, row, bool(reason), callbacks.has_called_envs)
            stopping = bool(reason or self._stop.signal_number or callbacks.failure)
            periodic = _crossed(before, counters.env_steps, job.checkpoint.every_steps)
            self._finished_version = workers.version
            if stopping or periodic or counters.best_step == counters.env_steps:
                self._save(workers)
            elif self._saver.is_time_to_write():
                self._save(workers, timed=True)
            elif self._saver.should_take(time.perf_counter() - previous):
                self._take(workers)
            self._meter.show(counters, last=stopping)
            if callbacks.failure:
                raise _saved_first(callbacks.failure, "`trouper resume` calls it again for this round")
            if reason:
                return reason
            if stopping:
                self._stop.raise_if_made()
            self._rebalance(workers)

    def _rebalance(self, workers: WorkerGroup) -> None:
        with self._stop.interruptible():
            if workers.evacuate():
                workers.rescale(self._saver.unsaved)
                return
        saved = self._saver.on_disk
        if not saved or saved.env_steps < self._counters.env_steps:
            self._save(workers, timed=True)
        raise _NodeLeaving

    def _reason_to_end(self) -> str | None:
        return self._callbacks.stop_reason or reason_to_end(self._job, self._counters)

    def _evaluate_if_due(self, workers: WorkerGroup, steps_before: int) -> dict[str, float]:
        settings = self._job.evaluation
        is_scheduled = bool(settings and _crossed(steps_before, self._counters.env_steps, settings.every_steps))
        if not (settings and (is_scheduled or self._reason_to_end())):
            return {}
        try:
            with self._stop.interruptible(), self._meter.evaluating():
                scores = self._evaluator.evaluate(workers, settings, self._counters)
        except EvaluationFailed as error:
            with suppress(RunError):  # Its workers may be lost too.
                self._log(self._counters.take_row())
                self._save(workers)
                _saved_first(error, "`trouper resume` with evaluation=false goes on")
            raise
        with self._stop.interruptible():
            self._callbacks.after_evaluation(scores, is_scheduled)
        return scores

    def _log(self, row: dict[str, Any]) -> None:
        self._silent_info_keys = {key for key in self._silent_info_keys if f"info/{key}" not in row}
        self._folder.add_metrics(row)
        self._observer.row(row)

    def _take(self, workers: WorkerGroup) -> None:
        self._counters.provenance = asdict(self._inputs.provenance)
        self._saver.take(workers, self._counters, self._callbacks)

    def _save(self, workers: WorkerGroup, timed: bool = False) -> None:
        self._take(workers)
        self._saver.write(timed)
        self._summarise("running")
        self._observer.saved()

    def _save_last_round(self, workers: WorkerGroup, first_counters: Counters) -> None:
        """Saves what a stop in the middle of a round can, and takes the counts and the rows back to that."""
        saver = self._saver
        is_behind = saver.newest is not None and saver.newest.policy.env_steps < self._counters.env_steps
        if is_behind and workers.is_at_last_round and workers.version == self._finished_version:
            with suppress(KeyboardInterrupt, RunError), self._stop.interruptible(_STATE_SECONDS):
                self._take(workers)
        if not self._stop.wants_checkpoint:  # A second request came meanwhile.
            return
        inexact = self._counters.inexact
        self._counters = Counters(**saver.newest.state["tally"]) if saver.newest else first_counters
        if saver.write():
            self._observer.saved()
        self._counters.inexact = inexact
        self._folder.rewind(self._counters.env_steps)
        self._meter.show(self._counters, last=True)

    def _end(self, status: str, reason: str | None) -> Result:
        if status == "succeeded" and self._silent_info_keys:
            log.warning(f"the env's info never held a number under: {', '.join(sorted(self._silent_info_keys))}")
        with suppress(OSError):  # On a full disk, the summary matters more.
            self._folder.add_event(status, env_steps=self._counters.env_steps, reason=reason)
        return self._summarise(status, reason)

    def _summarise(self, status: str, reason: str | None = None) -> Result:
        return write_summary(self._folder, self._job, self._counters, self._saver.on_disk, status, reason)


def _saved_first(error: RunError, remedy: str) -> RunError:
    error.args = (f"{error}\nThe run was saved first; {remedy}",)
    return error


def _crossed(before: int, after: int, interval: int) -> bool:
    return after // interval > before // interval
