"""Submitted jobs as text."""

from datetime import datetime
from typing import Any

from trouper.telemetry.display import format_result, format_return, phrases
from trouper.telemetry.observer import Progress

_Job = dict[str, Any]
_WIDEST_CELL = 40


def title(job: _Job) -> str:
    return harmless(f"{job['algorithm']} on {job['env']}, job {job['id']}" + f" ({job['name']})" * bool(job["name"]))


def state(job: _Job) -> str:
    return harmless(f"job {job['id']} is {job['state']}" + f": {job['reason']}" * bool(job["reason"]))


def result(job: _Job) -> str:
    keys = ("mean_return", "eval_return", "env_steps", "steps_per_second", "weights_sha256")
    figures = {key: job["summary"].get(key) for key in keys}
    inexact = [f"not exact: {harmless(reason)}" for reason in job["summary"].get("inexact_reasons") or ()]
    diagnoses = [f"diagnosis {harmless(line)}" for line in job["summary"].get("diagnoses") or ()]
    fetch = f"fetch it with: trouper jobs download {job['id']}"
    return "\n".join([*diagnoses, format_result("succeeded", **figures), *inexact, fetch])


def details(job: _Job) -> str:
    progress, summary, runner = job["progress"], job["summary"] or {}, job["runner"]
    figures = phrases(Progress(**progress)) if progress else []
    lines = {
        "id": job["id"],
        "name": job["name"],
        "owner": job["owner"],
        "job": f"{job['algorithm']} on {job['env']}",
        "state": job["state"] + f", stopping to be {job['stopping_as']}" * bool(job["stopping_as"]),
        "priority": job["priority"],
        "submitted": local_time(job["create_time"]),
        "started": local_time(job["start_time"]),
        "ended": local_time(job["end_time"]),
        "attempts": job["attempts"],
        "cpus": job["cpus"] and f"{job['cpus']}, of the {job['most_cpus']} that it can use",
        "runner": runner and f"process {runner['pid']} on {runner['node']}",
        "progress": " | ".join(figures if runner and progress and progress["seconds_left"] else figures[:2]),
        "weights_sha256": summary.get("weights_sha256"),
        "exact": summary and str(summary["exact"]).lower(),
        "gives way last": job["inexact_resume"] and f"its resume would not be exact: {job['inexact_resume']}",
        "run folder": job["run_folder"],
        "reason": job["reason"],
    }
    shown = [f"{name + ':':<16}{value}" for name, value in lines.items() if value]
    history = [f"  {local_time(note['time'])}  {note['text']}" for note in job["history"]]
    return harmless("\n".join([*shown, *["history:"] * bool(history), *history]))


def table(jobs: list[_Job]) -> str:
    rows = [["ID", "NAME", "STATE", "JOB", "STEPS", "RETURN", "OWNER", "SUBMITTED", "REASON"]]
    for job in jobs:
        progress = job["progress"] or {}
        score, steps = progress.get("episode_return"), progress and f"{progress['env_steps']:,}"
        cells = [job["id"], job["name"], job["state"], f"{job['algorithm']} on {job['env']}", steps or ""]
        cells += ["" if score is None else format_return(score), job["owner"], local_time(job["create_time"])[:-3]]
        rows.append([_cell(cell or "-", _WIDEST_CELL) for cell in cells] + [_cell(job["reason"], 2 * _WIDEST_CELL)])
    return columns(rows)


def columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(text: str, width: int) -> str:
    text = harmless(text).partition("\n")[0]
    return text if len(text) <= width else f"{text[: width - 3]}..."


def local_time(time: str | None) -> str:
    return datetime.fromisoformat(time).astimezone().strftime("%Y-%m-%d %H:%M:%S") if time else ""


def harmless(text: str) -> str:
    """One user's job must not steer another's terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)
