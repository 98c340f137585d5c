"""The commands that make, compare and share many runs."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from trouper.cli.calls import AsJson, Overrides, Run, Which, working
from trouper.cli.connecting import Ca
from trouper.telemetry.display import format_return

_MOST_LINES = 20


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A job, with seeds, a grid, a search or a population.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or that of a sweep to go on with.")],
    overrides: Overrides = None,
    parallel: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs at once. [default: all that fit]")
    ] = None,
    server: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Train on this job service.")] = None,
    code: Annotated[Path | None, typer.Option(metavar="DIR", help="Send it this folder of the job's modules.")] = None,
    priority: Annotated[int, typer.Option(metavar="N", min=-1000, max=1000, help="That of its jobs there.")] = 0,
    ca: Ca = None,
    as_json: AsJson = False,
) -> None:
    """Train a job with many seeds or settings."""
    with working():
        from trouper.sweep import command

        ranking = command.sweep(file, out, overrides or (), command.Where(parallel, server, ca, code, priority))
    print(json.dumps(ranking) if as_json else _as_text(ranking))


def report(
    places: Annotated[list[str], typer.Argument(metavar="DIR...", help="Runs, sweeps, or folders that hold some.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")] = Path("report.html"),
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="To plot. Give it once for each. [default: the returns]")
    ] = None,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Write its PNG and CSV files there too.")] = None,
) -> None:
    """Compare runs on one self-contained page."""
    with working():
        from trouper.report.page import write_report

        count = write_report(places, out, metric or (), export)
    print(f"wrote {out}, on {count} run{'s' * (count != 1)}")


def push(
    run: Run,
    repo: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="It is made if need be.", show_default=False)],
    checkpoint: Which = "final",
    private: Annotated[bool, typer.Option("--private", help="Make the repository private.")] = False,
    code: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Publish this folder of the job's modules too.")
    ] = None,
) -> None:
    """Publish a run on the Hugging Face Hub, with a model card."""
    with working():
        from trouper.api import sharing

        address = sharing.push(run, repo, checkpoint, private, code)
    print(address)


def _as_text(ranking: list[dict[str, Any]]) -> str:
    lines = [f"{'score':>10}  {'succeeded':>9}  exact  settings"]
    for group in ranking[:_MOST_LINES]:
        score, states = group["score"], [run["state"] for run in group["runs"]]
        shown = (
            states[0] if score is None and "succeeded" not in states else "-" if score is None else format_return(score)
        )
        settings = " ".join(f"{key}={json.dumps(value)}" for key, value in group["settings"].items())
        share = f"{states.count('succeeded')} of {len(states)}"
        exact = {run["exact"] for run in group["runs"]} - {None}
        word = "-" if not exact else "yes" if all(exact) else "no"
        lines.append(f"{shown:>10}  {share:>9}  {word:>5}  {settings}".rstrip())
    lines += [f"and {len(ranking) - _MOST_LINES} more"] * (len(ranking) > _MOST_LINES)
    best = [run for run in ranking[0]["runs"] if run["state"] == "succeeded" and run["score"] is not None]
    return "\n".join([*lines, *(f"best: {run['path']}" for run in best)])
