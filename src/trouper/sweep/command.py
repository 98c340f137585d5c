"""Starting a sweep in a folder, or going on with the one that is there."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock, Timeout

from trouper.errors import AccessDenied, JobError, RunError
from trouper.secrecy import Secrets
from trouper.storage.run_folder import RunFolder
from trouper.sweep.definition import Definition
from trouper.sweep.driver import Driver
from trouper.sweep.executor import Executor
from trouper.sweep.local import LocalExecutor
from trouper.sweep.state import FILE, SweepState, Trial, identity
from trouper.sweep.strategy import merit
from trouper.training.signals import stop_requests

log = logging.getLogger(__name__)

_LOCK = ".lock"


@dataclass(frozen=True)
class Where:
    parallel: int | None = None
    server: str | None = None  # like the rest, for a job service
    ca: Path | None = None
    code: Path | None = None
    priority: int = 0


def sweep(file: Path, out: Path, overrides: Iterable[str], where: Where) -> list[dict[str, Any]]:
    """Gives the settings that were tried, the best first, each with its mean `score` and its `runs`."""
    if not where.server and (where.ca or where.code or where.priority):
        raise JobError("--code, --ca and --priority are for a job service; name one with --server")
    definition, out = Definition(file, overrides), out.expanduser().absolute()
    with stop_requests(), _claimed(out):
        sweep_state = _sweep_state(out, definition, _fixed(definition, where))
        try:
            with closing(_executor(out, sweep_state, where)) as executor:
                Driver(definition, sweep_state, out, executor).run()
        except KeyboardInterrupt:
            log.warning(
                f"{'its jobs go on' if where.server else 'its runs are saved'}; the same command resumes the sweep"
            )
            raise
        except AccessDenied as error:
            raise JobError(f"{error}\nAny jobs of the sweep go on, and the same command resumes it") from None
        except ConnectionError:
            raise
        except OSError as error:
            raise RunError(f"can't write in {out}: {error.strerror}; make room, and run the same command") from None
    if failed := sum(trial.state == "failed" for trial in sweep_state.trials):
        log.warning(f"{failed} of {len(sweep_state.trials)} runs failed; {out / FILE} has the reasons")
    if all(trial.score is None for trial in sweep_state.trials):
        log.warning(
            "no run has a score, since no training episode ended; a `metric` or the job's `evaluation` gives one"
        )
    return _ranking(sweep_state, out, definition.settings.goal)


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    lock = FileLock(out / _LOCK, blocking=False)
    try:
        if not (out / FILE).exists() and out.exists() and {e.name for e in out.iterdir()} - {_LOCK, f".{FILE}.part"}:
            raise JobError(f"{out} holds something other than a sweep; choose another --out")
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise JobError(f"another process is sweeping in {out}; stop it, or let it end") from None
    except OSError as error:
        raise JobError(f"can't use {out}: {error.strerror}; choose another --out") from None
    try:
        yield
    finally:
        lock.release()


def _fixed(definition: Definition, where: Where) -> dict[str, Any]:
    """A grid may grow, and so may a search's trials. So may the seeds, unless a search's scores are their means."""
    settings = definition.settings.model_dump(exclude={"job": True, "grid": True, "search": {"trials"}})
    settings["seeds"] = settings["seeds"] if definition.settings.search else None
    return {"job": definition.job_data, **settings, "--server": bool(where.server)}


def _sweep_state(out: Path, definition: Definition, fixed: dict[str, Any]) -> SweepState:
    if not (out / FILE).exists():
        return SweepState(fixed=fixed)
    sweep_state = SweepState.read(out)
    if not (any(out.glob("*/job.yaml")) or any(trial.job_id for trial in sweep_state.trials)):
        return SweepState(fixed=fixed)  # Every job was refused, so there is nothing to lose.
    free = () if any(trial.score is not None for trial in sweep_state.trials) else ("metric", "goal")
    if changed := [
        key for key in fixed if key not in free and identity(fixed[key]) != identity(sweep_state.fixed.get(key))
    ]:
        raise JobError(
            f"the sweep in {out} had another {changed[0]}; restore that from its {FILE}, or choose another --out"
        )
    if gone := next((t for t in sweep_state.trials if t.state != "failed" and not definition.includes(t)), None):
        raise JobError(
            f"the grid and the seeds no longer hold {out / gone.name}; restore them, or choose another --out"
        )
    sweep_state.fixed = fixed
    return sweep_state


def _executor(out: Path, sweep_state: SweepState, where: Where) -> Executor:
    if not where.server:
        return LocalExecutor(out, where.parallel)
    from trouper.client.client import Client
    from trouper.sweep.remote import ServiceExecutor

    client = Client(where.server, ca=where.ca)
    return ServiceExecutor(client, out, sweep_state.id, where.parallel, where.code, where.priority)


def _ranking(sweep_state: SweepState, out: Path, goal: str) -> list[dict[str, Any]]:
    groups: dict[str, list[Trial]] = {}
    for trial in sweep_state.current():
        alike = trial.name if trial.generation is not None else identity(trial.cell, trial.candidate)
        groups.setdefault(alike, []).append(trial)
    found: list[dict[str, Any]] = []
    for trials in groups.values():
        scores = [trial.score for trial in trials if trial.state == "succeeded" and trial.score is not None]
        runs = [
            {"path": str(out / trial.name), "seed": trial.values["seed"]}
            | trial.model_dump(include={"state", "score", "env_steps", "weights_sha256", "reason"})
            | {"exact": RunFolder(out / trial.name).summary().get("exact")}
            for trial in trials
        ]
        settings = Secrets().hidden_in(trials[0].cell | trials[0].settings)
        found.append({"settings": settings, "score": fmean(scores) if scores else None, "runs": runs})
    return sorted(found, key=lambda group: (_is_partial(group), -merit(group["score"], goal)))


def _is_partial(group: dict[str, Any]) -> bool:
    """Its score is of the survivors, so it ranks below any that is whole."""
    return any(run["state"] != "succeeded" for run in group["runs"])
