"""A report's CSV files."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from trouper.report.groups import Group, differing
from trouper.report.runs import is_number

_OF_SUMMARY = ("env_steps", "seconds", "steps_per_second", "weights_sha256", "exact")


def runs_table(groups: Sequence[Group], metrics: Sequence[str]) -> bytes:
    keys = differing([run for group in groups for run in group.runs])
    rows = (
        [
            *(run.name, run.env, group.label, run.seed, run.status, *map(run.final, metrics)),
            *(*map(run.summary.get, _OF_SUMMARY), *map(run.settings.get, keys)),
        ]
        for group in groups
        for run in group.runs
    )
    return _csv(["run", "env", "group", "seed", "status", *metrics, *_OF_SUMMARY, *keys], rows)


def groups_table(groups: Sequence[Group], metrics: Sequence[str]) -> bytes:
    rows = []
    for group in groups:
        for metric in metrics:
            seeds, found = len(group.final_scores(metric)), group.final(metric)
            middle = float(found.middle) if found else None
            interval = (float(found.low), float(found.high)) if found and seeds > 1 else (None, None)
            rows.append([group.runs[0].env, group.label, len(group.runs), metric, middle, *interval, seeds])
    return _csv(["env", "group", "runs", "metric", "interquartile_mean", "low", "high", "finished_seeds"], rows)


def curves_table(groups: Sequence[Group], metrics: Sequence[str]) -> bytes:
    columns = list(dict.fromkeys(["env_steps", "seconds", *metrics]))
    rows = (
        [run.name, *(row.get(name) if is_number(row.get(name)) else None for name in columns)]
        for group in groups
        for run in group.runs
        for row in run.rows
    )
    return _csv(["run", *columns], rows)


def _csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerows(map(_as_text, row) for row in (header, *rows))
    return text.getvalue().encode(errors="replace")


def _as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts as a formula does, unless an apostrophe comes first."""
    if not isinstance(cell, str) or not (cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(tuple("\t\r\n"))):
        return cell
    return cell if re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell) else f"'{cell}"
