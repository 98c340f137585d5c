"""Showing progress: a live panel in a terminal or a notebook, and plain lines on standard error elsewhere."""

import html
import importlib
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from trouper.telemetry.observer import Observer, Progress

WARNING, _INDENT = "warning: ", "    "  # which start a warning's first line, and its others
_PLAIN_SECONDS, _NOTEBOOK_SECONDS = 5.0, 0.5


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().replace("\n", f"\n{_INDENT}")
        print(f"{WARNING}{message}", file=sys.stderr)  # looked up now: a live display replaces it


def show_warnings() -> None:
    logger = logging.getLogger("trouper")
    logger.handlers, logger.propagate = [_Warnings()], False


def lines_of_warnings(lines: Iterable[str]) -> Iterator[str]:
    """Picks them out of what a run has printed."""
    is_warning = False
    for line in lines:
        is_warning = line.startswith(WARNING) or (is_warning and line.startswith(_INDENT))
        if is_warning:
            yield line.rstrip("\n")


def format_return(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def format_result(
    status: str,
    mean_return: float | None,
    eval_return: float | None,
    env_steps: int,
    steps_per_second: float,
    weights_sha256: str | None,
) -> str:
    returns = {"return": mean_return, "eval_return": eval_return}
    shown = [f"{name} {format_return(value)}" for name, value in returns.items() if value is not None]
    score = f": {', '.join(shown)}" if shown else ""
    return (
        f"{status}{score} after {env_steps:,} steps, at {steps_per_second:,.0f} steps/s\n"
        f"weights_sha256: {weights_sha256}"
    )


def phrases(progress: Progress) -> list[str]:
    score = "-" if progress.episode_return is None else format_return(progress.episode_return)
    minutes, seconds = divmod(round(progress.seconds_left), 60)
    shares = ", ".join(f"{who} {share:.0%}" for who, share in sorted(progress.busy.items()))
    return [
        f"{progress.env_steps:,}/{progress.total_steps:,} steps",
        f"return {score}",
        *([] if progress.eval_return is None else [f"eval_return {format_return(progress.eval_return)}"]),
        f"{progress.steps_per_second:,.0f} steps/s",
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left",
        f"bottleneck: {max(progress.busy, key=progress.busy.__getitem__, default='-')} (busy: {shares})",
    ]


@contextmanager
def display(title: str, at_first: str = "starting workers") -> Iterator[Observer]:
    """Shows the progress as often as suits the stream."""
    if _is_in_a_notebook():
        yield _NotebookPanel(title, at_first)
        return
    if not sys.stderr.isatty():
        print(title, file=sys.stderr, flush=True)
        yield _PlainLines()
        return

    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    class Panel(Observer):
        def progress(self, progress: Progress) -> None:
            *figures, bottleneck = phrases(progress)
            bar = ProgressBar(progress.total_steps, min(progress.env_steps, progress.total_steps), width=72)
            live.update(Group(bar, Text(), Text("   ".join(figures), "bold"), Text(bottleneck)))

    console = Console(stderr=True)
    console.print(Text(title))
    with Live(Text(at_first, "dim"), console=console, refresh_per_second=4) as live:
        yield Panel()


class _PlainLines(Observer):
    def __init__(self) -> None:
        self._due = 0.0

    def progress(self, progress: Progress) -> None:
        if progress.last or time.monotonic() >= self._due:
            self._due = time.monotonic() + _PLAIN_SECONDS
            with suppress(OSError):  # A reader that has gone away is no reason to stop training.
                print(" | ".join(phrases(progress)), file=sys.stderr, flush=True)


def _is_in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython.get_ipython(), "kernel") if ipython else False


class _NotebookPanel(Observer):
    """One output that is updated in place. It is plain HTML, so it needs no widgets and stays in the saved notebook."""

    def __init__(self, title: str, at_first: str) -> None:
        self._title, self._due = title, 0.0
        show = importlib.import_module("IPython.display").display
        self._output = show(self._contents(0, [at_first]), raw=True, display_id=True)

    def progress(self, progress: Progress) -> None:
        if progress.last or time.monotonic() >= self._due:
            self._due = time.monotonic() + _NOTEBOOK_SECONDS
            done = min(1, progress.env_steps / progress.total_steps)
            self._output.update(self._contents(done, phrases(progress)), raw=True)

    def _contents(self, done: float, figures: list[str]) -> dict[str, str]:
        line = " | ".join(figures)
        bar = f'<progress value="{done:.3f}" max="1" style="width: 30em"></progress>'
        # Jupyter would typeset what stands between two dollar signs, unless it is code.
        title = f"<code>{html.escape(self._title)}</code>"
        return {
            "text/html": f"<div>{title}<br>{bar}<br>{html.escape(line)}</div>",
            "text/plain": f"{self._title}\n{line}",
        }
