"""The commands. Each imports its work only when it runs, so that `--help` is quick."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trouper.errors import JobError, RunError

if TYPE_CHECKING:
    from trouper.api.training import Result

_GAMES = 200

app = typer.Typer(
    help="Distributed reinforcement learning that gives the same weights on any number of actors.",
    epilog="Start with: trouper train ppo-cartpole",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PASS_UNKNOWN_OPTIONS = {"ignore_unknown_options": True}  # to `_split`, which knows what was meant

JobWords = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="JOB|KEY=VALUE",
        help="A job file or a recipe's name, and keys to replace, such as algorithm.lr=1e-3.",
        show_default=False,
    ),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Keys of the job to replace.")]
Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Which = Annotated[str, typer.Option(metavar="WHICH", help="final, best, or a step.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use the Ray cluster at HOST:PORT, or auto.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("trouper"))
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    logger = logging.getLogger("trouper")
    logger.handlers, logger.propagate = [_Warnings()], False


@app.command(context_settings=_PASS_UNKNOWN_OPTIONS)
def train(
    words: JobWords = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. [default: under runs/]")] = None,
    ray: Ray = None,
) -> None:
    """Train a job."""
    with _working():
        from trouper.api import training

        job, overrides = _split(words)
        result = training.train(job, out, overrides=overrides, ray=ray)
    _print_result(result)


@app.command(context_settings=_PASS_UNKNOWN_OPTIONS)
def check(words: JobWords = None) -> None:
    """Validate a job, step its env, and print the resolved job."""
    with _working():
        from trouper.api import training

        text = training.check(*_split(words))
    print(text, end="")


@app.command()
def recipes() -> None:
    """List the bundled jobs."""
    from trouper.recipes import description, recipes

    width = max(map(len, recipes()))
    for name, path in recipes().items():
        print(f"{name:<{width}}  {description(path)}")


@app.command()
def resume(run: Run, overrides: Overrides = None, ray: Ray = None) -> None:
    """Go on from a run's last good checkpoint."""
    with _working():
        from trouper.api import training

        result = training.resume(run, overrides=overrides or (), ray=ray)
    _print_result(result)


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="[default: evaluation.episodes, or 20]")] = None,
    checkpoint: Which = "final",
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Film an episode, as .mp4 or .gif.")] = None,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as training does.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score a run's policy on new episodes."""
    with _working():
        from trouper.api.evaluation import evaluate_run
        from trouper.telemetry.display import format_return

        flags = [f"evaluation.episodes={episodes}"] * (episodes is not None)
        flags += ["evaluation.deterministic=false"] * stochastic
        score = evaluate_run(run, [*(overrides or ()), *flags], checkpoint, video)
    if as_json:
        print(json.dumps(score.as_dict()))
    else:
        print(
            f"mean return {format_return(score.mean_return)} (deviation {format_return(score.std_return)}), "
            f"mean length {score.mean_length:,.1f}, over {score.episodes} episodes"
        )
        for name, value in score.details.items():
            print(f"{name} {value:.4g}")


@app.command()
def export(
    run: Run,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.", show_default=False)],
    checkpoint: Which = "final",
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="One of several policies, or an agent.")] = None,
) -> None:
    """Export a run's policy, from raw observations to the env's actions."""
    with _working():
        from trouper.api.export import export_onnx

        ends = export_onnx(run, onnx, checkpoint, policy)
    print(f"wrote {onnx}", *ends, sep="\n")


@app.command()
def league(
    run: Run,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIR|SCRIPT", help="Play a tournament with another run or a script. Give it once for each."
        ),
    ] = None,
    games: Annotated[int, typer.Option(metavar="N", min=2, help="For each pair of a tournament.")] = _GAMES,
    greedy: Annotated[bool, typer.Option("--greedy", help="Take the most likely actions in a tournament.")] = False,
    checkpoint: Which = "final",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Show a league's players, ratings and payoff matrix, or play a tournament between runs."""
    with _working():
        from trouper.api.league import standings, tournament
        from trouper.cli.standings import as_text

        if not against and (greedy or games != _GAMES):
            raise JobError("--games and --greedy are for a tournament; name an opponent with --against")
        table = tournament(run, against, games, greedy, checkpoint) if against else standings(run, checkpoint)
    print(json.dumps(table) if as_json else as_text(table))


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {record.getMessage()}", file=sys.stderr)  # looked up now: a live display replaces it


@contextmanager
def _working() -> Iterator[None]:
    """Sets the exit status, and keeps what an env prints out of the results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (JobError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, JobError) else 1) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


def _split(words: list[str] | None) -> tuple[str | None, list[str]]:
    """Tells the job from the overrides. A file whose name holds `=` is a job, if it exists."""
    words = words or []
    if option := next((word.partition("=")[0] for word in words if word.startswith("-")), None):
        raise JobError(f"no such option: {option} (see --help). Set a key of the job as KEY=VALUE, such as steps=1M")
    jobs = [word for word in words if not re.match(r"[\w.]*=", word) or os.path.isfile(word)]
    if len(jobs) > 1:
        raise JobError(f"{jobs[1]!r} follows the job {jobs[0]!r}; write overrides as KEY=VALUE, with no spaces")
    if not words:
        raise JobError("name a job file, a recipe (see `trouper recipes`), or an env, as in env=CartPole-v1")
    return next(iter(jobs), None), [word for word in words if word not in jobs]


def _print_result(result: "Result") -> None:
    from trouper.telemetry.display import format_return

    score = "no finished episode" if result.mean_return is None else f"return {format_return(result.mean_return)}"
    print(
        f"{result.status}: {score} after {result.env_steps:,} steps, at {result.steps_per_second:,.0f} steps/s\n"
        f"weights_sha256: {result.weights_sha256}\nrun folder: {result.path}"
    )


def main() -> None:
    # Results keep standard output to themselves, whatever a simulator's native code writes to descriptor 1.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    app(prog_name="trouper")
