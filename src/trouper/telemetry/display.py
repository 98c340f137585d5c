"""Progress on standard error: a live panel in a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_PLAIN_SECONDS = 5.0


@dataclass(frozen=True)
class Progress:
    env_steps: int
    total_steps: int
    episode_return: float | None
    steps_per_second: float
    seconds_left: float
    busy: dict[str, float]  # for each role, its busiest worker's share of the time
    last: bool

    def phrases(self) -> list[str]:
        score = "-" if self.episode_return is None else format_return(self.episode_return)
        minutes, seconds = divmod(round(self.seconds_left), 60)
        shares = ", ".join(f"{who} {share:.0%}" for who, share in self.busy.items())
        return [
            f"{self.env_steps:,}/{self.total_steps:,} steps",
            f"return {score}",
            f"{self.steps_per_second:,.0f} steps/s",
            f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left",
            f"bottleneck: {max(self.busy, key=self.busy.__getitem__)} (busy: {shares})",
        ]


Watcher = Callable[[Progress], None]


def format_return(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


@contextmanager
def display(title: str) -> Iterator[Watcher]:
    """Shows each `Progress` that it is given, as often as suits the stream."""
    if not sys.stderr.isatty():
        print(title, file=sys.stderr, flush=True)
        yield _PlainLines()
        return

    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    def panel(progress: Progress) -> Group:
        *figures, bottleneck = progress.phrases()
        bar = ProgressBar(progress.total_steps, min(progress.env_steps, progress.total_steps), width=72)
        return Group(bar, Text(), Text("   ".join(figures), "bold"), Text(bottleneck))

    console = Console(stderr=True)
    console.print(Text(title))
    with Live(Text("starting workers", "dim"), console=console, refresh_per_second=4) as live:
        yield lambda progress: live.update(panel(progress))


class _PlainLines:
    def __init__(self) -> None:
        self._due = 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.last or time.monotonic() >= self._due:
            self._due = time.monotonic() + _PLAIN_SECONDS
            with suppress(OSError):  # A reader that has gone away is no reason to stop training.
                print(" | ".join(progress.phrases()), file=sys.stderr, flush=True)
