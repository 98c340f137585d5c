"""Finding the runs of a report, and reading them. It imports none of their code."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trouper.api.league import Standings, standings
from trouper.arrays import Array
from trouper.errors import JobError, RunError
from trouper.secrecy import Secrets
from trouper.spec import syntax
from trouper.spec.draft import read_text
from trouper.storage.run_folder import RunFolder
from trouper.sweep.state import FILE, SweepState
from trouper.training.saved_runs import SavedRun, is_on_the_hub

log = logging.getLogger(__name__)

_NEVER_SHOWN = ("seed", "continue_from.run", "continue_from.trust_code")
_IN_THE_SUMMARY = {"episode_return": "mean_return", "eval_return": "eval_return"}
# They don't change what is learned at a step.
_INCIDENTAL = (
    *("tracking", "checkpoint", "module_paths", "continue_from", "rollout.timeout_s"),
    *("resources.actors", "resources.move_shards", "resources.colocate", "resources.gpus_per_actor"),
)


@dataclass(frozen=True)
class Run:
    name: str
    env: str
    seed: str
    settings: dict[str, str]  # by dotted key, without credentials
    summary: dict[str, Any]
    rows: list[dict[str, Any]]
    league: Standings | None

    @property
    def status(self) -> str:
        status = str(self.summary.get("status", "unknown"))
        return f"{status}, with its metrics cut off" if self.has_finished and not self._has_last_row else status

    @property
    def has_finished(self) -> bool:
        return self.summary.get("status") == "succeeded"

    @property
    def exact(self) -> bool | None:
        return exact if isinstance(exact := self.summary.get("exact"), bool) else None

    @property
    def _has_last_row(self) -> bool:
        return any(row.get("env_steps") == self.summary.get("env_steps") for row in reversed(self.rows))

    def curve(self, across: str, metric: str) -> Array:
        """[points, 2]."""
        pairs = ((row.get(across), row.get(metric)) for row in self.rows)
        return np.array([pair for pair in pairs if all(map(is_number, pair))], float).reshape(-1, 2)

    def latest(self, metric: str) -> float | None:
        return float(curve[-1, 1]) if len(curve := self.curve("env_steps", metric)) else None

    def final(self, metric: str) -> float | None:
        """None unless it has finished. Where its metrics are cut off, the summary has the returns."""
        if not self.has_finished:
            return None
        if self._has_last_row:
            return self.latest(metric)
        score = self.summary.get(_IN_THE_SUMMARY.get(metric, ""))
        return float(score) if score is not None and is_number(score) else None


class _Variants:
    """Numbers the values that look alike once their credentials are hidden, so that their runs stay apart."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], list[str]] = {}

    def shown(self, key: str, text: str, hidden: str) -> str:
        seen = self._seen.setdefault((key, hidden), [])
        if text not in seen:
            seen.append(text)
        return hidden if text == seen[0] else f"{hidden} ({seen.index(text) + 1})"


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.sqrt(np.finfo(float).max)


def gather(places: Sequence[str]) -> tuple[list[Run], dict[str, SweepState]]:
    """A place is a run, or a folder with runs at any depth. Also gives the sweeps that were found, by name."""
    found, sweeps = dict[Path, str](), dict[str, SweepState]()
    for place in places:
        if is_on_the_hub(place):
            found[SavedRun.open(place).folder.path] = place
        elif paths := list(_search(Path(os.path.abspath(os.path.expanduser(place))), sweeps)):
            found |= {path.resolve(): str(path) for path in paths}
        else:
            raise JobError(f"{place} holds no run; give run folders, a sweep's folder, or a folder that holds some")
    names, runs, variants = Counter(map(os.path.basename, found.values())), [], _Variants()
    shared = os.path.commonpath([name for name in found.values() if os.path.isabs(name)] or ["/"])
    for path, name in found.items():
        if not is_on_the_hub(name):
            name = os.path.basename(name) if max(names.values()) == 1 else os.path.relpath(name, shared)
        try:
            runs.append(_read(RunFolder(path), name, variants))
        except (JobError, OSError) as error:
            log.warning(f"leaving out {name}: {error}")
    if not runs:
        raise JobError("none of the runs can be read")
    return _without_incidentals(runs), sweeps


def _without_incidentals(runs: list[Run]) -> list[Run]:
    """Keeps those that alone set apart two runs of one seed, such as a trunk and its branch: they are one sample."""

    def kept(run: Run, telling: Collection[str] = ()) -> dict[str, str]:
        starts = tuple(f"{key}." for key in _INCIDENTAL)
        return {key: text for key, text in run.settings.items() if key in telling or not f"{key}.".startswith(starts)}

    firsts, telling = dict[Any, Run](), set[str]()
    for run in runs:
        twin = firsts.setdefault((run.seed, frozenset(kept(run).items())), run)
        telling |= {key for key, _ in run.settings.items() ^ twin.settings.items()}
    return [replace(run, settings=kept(run, telling)) for run in runs]


def _search(folder: Path, sweeps: dict[str, SweepState]) -> Iterator[Path]:
    for home, inner, files in os.walk(folder):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if {"job.yaml", "summary.json"} <= set(files) or {"job.yaml", "metrics.jsonl"} <= set(files):
            inner.clear()
            yield Path(home)
        elif FILE in files and any(name[:3].isdecimal() for name in inner):
            sweeps[os.path.basename(home)] = found = SweepState.read(Path(home))
            inner[:] = [trial.name for trial in found.current() if trial.name in inner]


def _read(folder: RunFolder, name: str, variants: _Variants) -> Run:
    job = syntax.parse(read_text(folder.job_file), str(folder.job_file)).data
    if not isinstance(job, dict):
        raise JobError(f"{folder.job_file} holds no job")
    secrets, summary = Secrets(data=job), folder.summary()
    pairs = zip(_flattened(job, ""), _flattened(secrets.hidden_in(job), ""), strict=True)
    flat, league = {key: variants.shown(key, text, hidden) for (key, text), (_, hidden) in pairs}, None
    if summary.get("reason") != "at_step":  # It counts only where it has ended the run.
        flat.pop("stop.at_step", None)
    if job.get("league"):
        with suppress(JobError, RunError):  # It may have no checkpoint yet.
            league = standings(folder.path)
    settings = {key: value for key, value in flat.items() if key not in _NEVER_SHOWN}
    env = flat.get("env.id") or flat.get("env.factory") or flat.get("env", "")
    name = secrets.hidden(name).encode(errors="replace").decode()
    for key in ("inexact_reasons", "diagnoses"):
        summary[key] = [secrets.hidden(str(line)) for line in summary.get(key) or ()]
    return Run(name, env, flat.get("seed", "0"), settings, summary, folder.rows(), league)


def _flattened(data: dict[Any, Any], start: str) -> Iterator[tuple[str, str]]:
    for name, value in data.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{start}{name}.")
        elif value is not None:
            yield (
                f"{start}{name}",
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, skipkeys=True),
            )
