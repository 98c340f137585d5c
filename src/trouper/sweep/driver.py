"""The sweep's loop: it starts what the strategies propose while there is room, and records how each run ends."""

import logging
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trouper.errors import AccessDenied, JobError, RunError, ServerFull
from trouper.hints import suggest
from trouper.storage.run_folder import RunFolder
from trouper.sweep.changes import Changes
from trouper.sweep.definition import Definition
from trouper.sweep.executor import Ending, Executor
from trouper.sweep.population import Population
from trouper.sweep.state import SweepState, Trial, identity
from trouper.sweep.strategy import Strategy
from trouper.telemetry.display import WARNING, format_return, lines_of_warnings

log = logging.getLogger(__name__)

Rows = Sequence[dict[str, Any]]

_PAUSE_SECONDS, _RUNGS, _RESUMES = 0.25, 10, 2
_SECONDS_BETWEEN_NOTICES = 300
_USUAL_METRICS = ("episode_return", "eval_return")


class Driver:
    def __init__(self, definition: Definition, sweep_state: SweepState, folder: Path, executor: Executor) -> None:
        self._definition, self._sweep_state, self._folder, self._executor = definition, sweep_state, folder, executor
        kind = _strategy(definition)
        self._strategies = {identity(cell): kind(definition, cell) for cell in definition.cells}
        self._trials: dict[str, list[Trial]] = {cell: [] for cell in self._strategies}
        for trial in filter(definition.includes, sweep_state.trials):
            self._trials[identity(trial.cell)].append(trial)
        self._open = dict(self._strategies)  # those that may have something to propose
        self._active: dict[str, tuple[Trial, int]] = {}  # each with its job's steps
        self._pruned, self._losses, self._refusals = set[str](), dict[str, int](), list[str]()
        self._warnings: set[str] = set()
        self._next_notice = 0.0  # the time from which it may say again why it waits
        self._changes = Changes(folder, sweep_state.trials)

    def run(self) -> None:
        self._changes.require_none()
        self._take_up()
        while self._fill():
            time.sleep(_PAUSE_SECONDS)
            for trial, steps in list(self._active.values()):
                if ending := self._executor.ending(trial):
                    del self._active[trial.name]
                    self._end(trial, ending, steps)
                elif self._strategies[identity(trial.cell)].prunes and trial.name not in self._pruned:
                    self._judge(trial, steps)
        if not any(trial.state == "succeeded" for trial in self._sweep_state.trials):
            if len(self._refusals) == len(self._sweep_state.trials):
                raise JobError(f"every job was refused. The first: {self._refusals[0]}")
            raise RunError("no run succeeded; the same command tries them again")

    def _take_up(self) -> None:
        """A failed run is tried again, unless later decisions have taken its failure into account."""
        for trials in self._trials.values():
            again = not self._definition.space or all(trial.state != "succeeded" for trial in trials)
            for trial in trials:
                if trial.state == "failed" and again:
                    trial.state, trial.job_id, trial.tries = "waiting", None, trial.tries + 1
                elif trial.state == "running":
                    trial.state = "waiting"
                elif trial.state == "succeeded" and trial.score is None:  # The metric may have been corrected.
                    trial.score = self._final_score(RunFolder(self._folder / trial.name).rows())

    def _fill(self) -> bool:
        """Says whether any is running, or waits for room on a server."""
        while trial := self._next():
            draft = self._definition.draft(trial.values)
            try:
                if not (trial.job_id or self._executor.has_room(draft)):
                    break
                steps = draft.job().steps
                self._executor.start(trial, draft, self._sweep_state.named(trial.parent) if trial.parent else None)
            except ServerFull as error:
                if time.monotonic() >= self._next_notice:
                    _say(f"the sweep waits, because {error}")
                    self._next_notice = time.monotonic() + _SECONDS_BETWEEN_NOTICES
                return True
            except JobError as error:
                if isinstance(error, AccessDenied) and self._definition.space:
                    raise  # A search or a population would not try it again.
                self._end(trial, Ending(str(error), refused=True), 0)
            else:
                trial.state, self._active[trial.name] = "running", (trial, steps)
                self._sweep_state.save(self._folder)
                _say(f"{trial.name}: started" + "".join(f", {k}={v}" for k, v in trial.settings.items()))
        return bool(self._active)

    def _next(self) -> Trial | None:
        """A search is asked only when there is room, so that it knows all that it can."""
        if waiting := [trial for trials in self._trials.values() for trial in trials if trial.state == "waiting"]:
            return next((trial for trial in waiting if trial.job_id), waiting[0])
        for cell, strategy in list(self._open.items()):
            if self._definition.settings.search and not self._executor.has_room(self._definition.draft(strategy.cell)):
                return None
            if proposed := strategy.propose(self._trials[cell]):
                self._trials[cell] += proposed
                for trial in proposed:
                    self._sweep_state.add(trial)
                self._sweep_state.save(self._folder)
                return proposed[0]
            del self._open[cell]
        return None

    def _judge(self, trial: Trial, steps: int) -> None:
        if (rungs := self._rungs(self._executor.rows(trial), steps)).keys() <= trial.rungs.keys():
            return
        trial.rungs, cell = rungs, identity(trial.cell)
        for hopeless in self._strategies[cell].hopeless(trial, self._trials[cell]) if max(rungs) < _RUNGS else ():
            self._pruned.add(hopeless.name)
            if hopeless.name in self._active:
                self._executor.stop(hopeless)
            else:
                self._end(hopeless, Ending("pruned"), steps)

    def _end(self, trial: Trial, ending: Ending, steps: int) -> None:
        pruned, run = trial.name in self._pruned, RunFolder(self._folder / trial.name)
        self._pass_on_warnings(trial)
        self._losses[trial.name] = losses = self._losses.get(trial.name, 0) + ending.lost
        if ending.lost and not pruned and losses <= _RESUMES:
            trial.state = "waiting"
            _say(f"{trial.name}: {ending.error}. It goes on from its last checkpoint")
            return
        summary, rows = run.summary(), run.rows()
        if ending.error is None and (reasons := self._changes.add(trial)):  # It is trained anew, if the sweep goes on.
            run.path.rename(tempfile.mkdtemp(prefix=f"changed-{trial.name}-", dir=self._folder))
            trial.state, trial.job_id, trial.tries = "waiting", None, trial.tries + 1
            self._sweep_state.save(self._folder)
            raise self._changes.refusal(reasons)
        trial.state = "succeeded" if ending.error is None else "pruned" if pruned else "failed"
        hidden = self._definition.draft(trial.values).secrets().hidden
        trial.reason = hidden(str(ending.error)) if trial.state == "failed" else summary.get("reason")
        trial.env_steps, trial.weights_sha256 = summary.get("env_steps", 0), summary.get("weights_sha256")
        trial.rungs = self._rungs(rows, steps) if self._definition.settings.search else {}
        self._refusals += [str(ending.error)] * ending.refused
        self._open[identity(trial.cell)] = self._strategies[identity(trial.cell)]
        try:
            trial.score = self._final_score(rows) if trial.state == "succeeded" else self._score(rows)
        finally:
            self._sweep_state.save(self._folder)
        score = "no score" if trial.score is None else f"score {format_return(trial.score)}"
        outcome = trial.reason if trial.state == "failed" else f"{score} after {trial.env_steps:,} steps"
        note = ", not exact" if trial.state == "succeeded" and summary.get("exact") is False else ""
        _say(f"{trial.name}: {trial.state}: {outcome}{note}")
        self._changes.require_none()

    def _pass_on_warnings(self, trial: Trial) -> None:
        """Each is shown once, since most hold for every run."""
        text = "\n".join(lines_of_warnings(self._executor.output(trial)))
        for warning in f"\n{text}".split(f"\n{WARNING}")[1:]:
            if warning not in self._warnings and not warning.startswith("saved at step"):
                self._warnings.add(warning)
                log.warning(f"{trial.name}: {warning}")

    def _rungs(self, rows: Rows, steps: int) -> dict[int, float]:
        reached = [rung for rung in range(1, _RUNGS + 1) if rows and rows[-1]["env_steps"] * _RUNGS >= rung * steps]
        scores = {r: self._score([row for row in rows if row["env_steps"] * _RUNGS <= r * steps]) for r in reached}
        return {rung: score for rung, score in scores.items() if score is not None}

    def _score(self, rows: Rows) -> float | None:
        names = [metric] if (metric := self._definition.settings.metric) else _USUAL_METRICS
        return next((float(row[n]) for n in names for row in reversed(rows) if row.get(n) is not None), None)

    def _final_score(self, rows: Rows) -> float | None:
        metric, known = self._definition.settings.metric, sorted({name for row in rows for name in row})
        if metric and metric not in known and all(trial.score is None for trial in self._sweep_state.trials):
            hint = suggest(metric, known) or "."
            raise JobError(
                f"the runs have no metric {metric!r}{hint} Correct it, and go on. They have: {', '.join(known)}"
            )
        return self._score(rows)


def _strategy(definition: Definition) -> type[Strategy]:
    if not definition.settings.search:
        return Population if definition.settings.population else Strategy
    from trouper.sweep.search import Search  # Optuna takes a second to import.

    return Search


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
