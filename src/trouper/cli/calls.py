"""What the commands have in common: a job's words, and the exit status."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer

from trouper.errors import JobError, RunError

PASS_UNKNOWN_OPTIONS = {"ignore_unknown_options": True}  # to `split`, which knows what was meant

JobWords = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="JOB|KEY=VALUE",
        help="A job file or a recipe's name, and keys to replace, such as algorithm.lr=1e-3.",
        show_default=False,
    ),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Keys of the job to replace.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or hf://OWNER/NAME.", show_default=False)]
Which = Annotated[str, typer.Option(metavar="WHICH", help="final, best, or a step.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Metrics = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics there.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use the Ray cluster at HOST:PORT, or auto.")]


@contextmanager
def working() -> Iterator[None]:
    """Sets the exit status, and keeps what an env prints out of the results."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except BrokenPipeError:  # The results' reader has gone, as `head` does. Typer ends quietly.
        raise
    except (JobError, RunError, ConnectionError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, JobError) else 1) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None


def split(words: list[str] | None) -> tuple[str | None, list[str]]:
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
