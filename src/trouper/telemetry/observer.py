"""What the runner tells those who watch a run."""

from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
"""One line of metrics.jsonl."""


@dataclass(frozen=True)
class Progress:
    env_steps: int
    total_steps: int
    episode_return: float | None
    steps_per_second: float
    seconds_left: float
    busy: dict[str, float]  # for each role, its busiest worker's share of the time
    last: bool = False
    ratings: dict[str, float] = field(default_factory=dict)  # of a league
    eval_return: float | None = None  # the latest


class Observer:
    """It is called between rounds, so training waits for it."""

    def begin(self, env_steps: int) -> None:
        """Training starts from this step, or goes back to it."""

    def restarted(self, count: int) -> None:
        """The run's resumes and recoveries now number this many."""

    def row(self, row: Row) -> None:
        """It has just been logged."""

    def progress(self, progress: Progress) -> None:
        """After each round."""

    def saved(self) -> None:
        """A checkpoint has been added, and nothing writes to the run folder until this returns."""


class Audience(Observer):
    """Several observers as one."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def begin(self, env_steps: int) -> None:
        for observer in self._observers:
            observer.begin(env_steps)

    def restarted(self, count: int) -> None:
        for observer in self._observers:
            observer.restarted(count)

    def row(self, row: Row) -> None:
        for observer in self._observers:
            observer.row(row)

    def progress(self, progress: Progress) -> None:
        for observer in self._observers:
            observer.progress(progress)

    def saved(self) -> None:
        for observer in self._observers:
            observer.saved()
