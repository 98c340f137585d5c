"""Writing a report: one page that holds its own pictures and tables, and runs no script."""

import re
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from trouper.errors import JobError
from trouper.hints import suggest
from trouper.report import figures, tables
from trouper.report.groups import Group, differing, grouped
from trouper.report.runs import Run, gather, is_number
from trouper.secrecy import Secrets
from trouper.storage.files import replacing
from trouper.sweep.state import SweepState
from trouper.telemetry.display import format_return

_USUAL_METRICS = ("episode_return", "eval_return", "exploitability")
_LOWER_IS_BETTER = re.compile("exploitability|loss")
_TYPES = {"png": "image/png", "csv": "text/csv"}


def write_report(places: Sequence[str], out: Path, metrics: Sequence[str] = (), export: Path | None = None) -> int:
    """Gives the number of runs. Each picture and table is also written into the folder `export`, if one is given."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise JobError(f"--out takes an .html file, and not {out}; --export DIR writes the PNG and CSV files")
    runs, sweeps = gather(places)
    metrics, made = _metrics(runs, metrics), dict[str, bytes]()

    def kept(stem: str, picture: bytes) -> str:
        made[name := f"{len(made) + 1:02}-{re.sub(r'[^A-Za-z0-9_]+', '-', stem)[:60].strip('-')}.png"] = picture
        return name

    envs, every = [], list[Group]()
    for env in dict.fromkeys(run.env for run in runs):
        own = [run for run in runs if run.env == env]
        shown = [
            metric
            for metric in metrics
            if any(run.latest(metric) is not None or run.final(metric) is not None for run in own)
        ]
        every += (groups := _ranked(grouped(own), shown))
        pictures = {metric: kept(f"{env}-{metric}", figures.curves(env, groups, metric)) for metric in shown}
        envs.append({"name": env, "groups": groups, "pictures": pictures, "keys": differing(own)})
    leagues = [(run, kept(f"league-{run.name}", figures.league(run.name, run.league))) for run in runs if run.league]
    for name, table in {
        "runs": tables.runs_table,
        "groups": tables.groups_table,
        "curves": tables.curves_table,
    }.items():
        made[f"{name}.csv"] = table(every, metrics)
    page = _template().render(
        count=len(runs),
        envs=envs,
        leagues=leagues,
        lineages={name: found for name, sweep in sweeps.items() if (found := _lineage(sweep))},
        links={
            name: f"data:{_TYPES[name[-3:]]};base64,{b64encode(content).decode()}" for name, content in made.items()
        },
    )
    written = {(export / name, "--export"): content for name, content in made.items() if export}
    for (path, option), content in (written | {(out, "--out"): page.encode(errors="replace")}).items():
        with replacing(path, option) as draft:
            draft.write_bytes(content)
    return len(runs)


def _metrics(runs: Sequence[Run], wanted: Sequence[str]) -> list[str]:
    known = sorted({name for run in runs for row in run.rows for name, value in row.items() if is_number(value)})
    if lacking := next((name for name in wanted if name not in known), None):
        raise JobError(
            f"no run has the metric {lacking!r}{suggest(lacking, known) or '.'} They have: {', '.join(known)}"
        )
    return list(dict.fromkeys(wanted)) or [n for n in _USUAL_METRICS if n in known] or [n for n in known if "loss" in n]


def _ranked(groups: list[Group], metrics: Sequence[str]) -> list[Group]:
    """By the first metric, the best first."""

    def rank(group: Group) -> tuple[bool, float]:
        found = group.final(metrics[0]) if metrics else None
        return (False, float(found.middle) * (1 if _LOWER_IS_BETTER.search(metrics[0]) else -1)) if found else (True, 0)

    return sorted(groups, key=rank)


def _lineage(sweep: SweepState) -> list[dict[str, Any]]:
    """Each time that a member of a population took over from another."""
    pairs = ((trial, sweep.named(trial.parent)) for trial in sweep.trials if trial.parent)
    hidden_in = Secrets().hidden_in
    return [
        {"trial": trial, "parent": parent, "settings": hidden_in(trial.settings)}
        for trial, parent in pairs
        if trial.member != parent.member
    ]


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "score": lambda value: "" if value is None else format_return(float(value)),
        "whole": lambda value: f"{value:,.0f}" if is_number(value) else "",
        "colour": figures.colour,
    }
    return environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
