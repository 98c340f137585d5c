"""The commands. Each imports its work only when it runs, so that `--help` is quick."""

import gc
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trouper.cli import jobs, research, serve, users
from trouper.cli.calls import (
    PASS_UNKNOWN_OPTIONS,
    AsJson,
    JobWords,
    Metrics,
    Overrides,
    Ray,
    Run,
    Which,
    split,
    working,
)
from trouper.errors import JobError
from trouper.machine import collect_garbage_seldom
from trouper.telemetry.display import format_result, format_return, show_warnings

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

Trust = Annotated[
    bool, typer.Option("--trust-code", help="Let someone else's run import the code that it names. Read it first.")
]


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
    show_warnings()


@app.command(context_settings=PASS_UNKNOWN_OPTIONS)
def train(
    words: JobWords = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. [default: under runs/]")] = None,
    ray: Ray = None,
    metrics: Metrics = None,
) -> None:
    """Train a job."""
    with working():
        from trouper.api import training

        job, overrides = split(words)
        result = training.train(job, out, overrides=overrides, ray=ray, metrics=metrics)
    _print_result(result)


@app.command(context_settings=PASS_UNKNOWN_OPTIONS)
def check(words: JobWords = None) -> None:
    """Validate a job or a sweep, step its env, and print it with its defaults."""
    with working():
        from trouper.api import training
        from trouper.sweep.checking import check_sweep, is_sweep_file

        job, overrides = split(words)
        text = check_sweep(Path(job), overrides) if job and is_sweep_file(job) else training.check(job, overrides)
    print(text, end="")


@app.command()
def recipes() -> None:
    """List the bundled jobs."""
    from trouper.recipes import description, recipes

    width = max(map(len, recipes()))
    for name, path in recipes().items():
        print(f"{name:<{width}}  {description(path)}")


@app.command()
def fork(
    algorithm: Annotated[str, typer.Argument(metavar="ALGORITHM", help="A built-in one, such as ppo.")],
    file: Annotated[Path, typer.Argument(metavar="FILE.py", help="The new file.")],
) -> None:
    """Copy a built-in algorithm's source for editing, and print the module:name to train it by."""
    with working():
        from trouper.algorithms.forking import fork

        name = fork(algorithm, file)
        if "." not in name and file.absolute().parent.resolve() != Path.cwd().resolve():
            print(f"to use it, put the job file in {file.parent}, or list that folder in module_paths")
    print(name)


@app.command()
def resume(
    run: Run,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Go on in a new run folder, where keys such as lr may change.")
    ] = None,
    ray: Ray = None,
    metrics: Metrics = None,
    trust_code: Trust = False,
) -> None:
    """Go on from a run's last good checkpoint."""
    with working():
        from trouper.api import training

        result = training.resume(run, out, overrides=overrides or (), ray=ray, metrics=metrics, trust_code=trust_code)
    _print_result(result)


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="[default: evaluation.episodes, or 20]")] = None,
    checkpoint: Which = "final",
    video: Annotated[Path | None, typer.Option(metavar="FILE", help="Film an episode, as .mp4 or .gif.")] = None,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as training does.")] = False,
    record: Annotated[
        str | None,
        typer.Option(metavar="ID|DIR", help="Keep the episodes as a Minari dataset, such as hopper/expert-v0."),
    ] = None,
    trust_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Score a run's policy on new episodes."""
    with working():
        from trouper.api.evaluation import evaluate_run

        flags = [f"evaluation.episodes={episodes}"] * (episodes is not None)
        flags += ["evaluation.deterministic=false"] * stochastic
        score = evaluate_run(run, [*(overrides or ()), *flags], checkpoint, video, record, trust_code)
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
    opset: Annotated[int, typer.Option(metavar="N", help="The version of ONNX's operators.")] = 18,
    trust_code: Trust = False,
) -> None:
    """Export a run's policy, from raw observations to the env's actions."""
    with working():
        from trouper.api.export import export
        from trouper.api.policy import load_policy

        ends = export(load_policy(run, policy, checkpoint, trust_code=trust_code), onnx, opset=opset)
    print(f"wrote {onnx}", *ends, sep="\n")


@app.command()
def league(
    run: Run,
    overrides: Overrides = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIR|SCRIPT", help="Play a tournament with another run or a script. Give it once for each."
        ),
    ] = None,
    exploit: Annotated[
        bool, typer.Option("--exploit", help="Train a best response on each side, and show what it gains.")
    ] = False,
    games: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, help=f"For each pair of a tournament ({_GAMES}), or for each best response."),
    ] = None,
    greedy: Annotated[bool, typer.Option("--greedy", help="The runs take their most likely actions.")] = False,
    checkpoint: Which = "final",
    trust_code: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Show a league's players, ratings and payoff matrix, play a tournament between runs, or exploit its policy."""
    with working():
        from trouper.api.exploit import exploit as train_responses
        from trouper.api.league import standings, tournament
        from trouper.cli.standings import as_text, gain_as_text

        for is_wrong, problem in (
            (exploit and against, "--exploit trains its own opponents; leave out --against"),
            (overrides and not exploit, "KEY=VALUE is for the job of a best response; add --exploit"),
            (
                (greedy or games) and not (against or exploit),
                "--games and --greedy are for a tournament; name an opponent with --against",
            ),
        ):
            if is_wrong:
                raise JobError(problem)
        if exploit:
            found = train_responses(run, overrides or (), games, greedy, checkpoint, trust_code)
        elif against:
            found = tournament(run, against, games or _GAMES, greedy, checkpoint, trust_code)
        else:
            found = standings(run, checkpoint)
    print(json.dumps(found) if as_json else (gain_as_text if exploit else as_text)(found))


for command in (research.sweep, research.report, research.push, serve.serve):
    app.command()(command)
app.command(context_settings=PASS_UNKNOWN_OPTIONS)(jobs.submit)
app.add_typer(jobs.app, name="jobs")
app.add_typer(users.app, name="users")


def _print_result(result: "Result") -> None:
    figures = result.mean_return, result.eval_return, result.env_steps, result.steps_per_second, result.weights_sha256
    for line in result.diagnoses:
        print(f"diagnosis {line}")
    print(f"{format_result(result.status, *figures)}\nrun folder: {result.path}")


def main() -> None:
    # Results keep standard output to themselves, whatever a simulator's native code writes to descriptor 1.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach us as errors.
    collect_garbage_seldom()
    try:
        app(prog_name="trouper")
    finally:  # Python would otherwise search all of torch's objects for garbage several times as it exits.
        gc.collect()
        gc.freeze()
