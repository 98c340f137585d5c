"""What a sweep asks of the place where its runs train."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from trouper.spec.draft import Draft
from trouper.sweep.state import Trial


class Ending(NamedTuple):
    error: str | None = None
    refused: bool = False  # as a bad job is
    lost: bool = False  # its process died, so it may go on


class Executor(Protocol):
    """Trains a sweep's runs, on this machine or on a job service."""

    def has_room(self, draft: Draft) -> bool: ...

    def start(self, trial: Trial, draft: Draft, parent: Trial | None) -> None:
        """Or goes on with it, or finds it still running. Raises `JobError` if it is refused."""

    def ending(self, trial: Trial) -> Ending | None:
        """Once there is one, the run's folder is among the sweep's."""

    def rows(self, trial: Trial) -> list[dict[str, Any]]:
        """Of a run under way."""

    def output(self, trial: Trial) -> Iterable[str]:
        """The lines that a run which has ended printed."""

    def stop(self, trial: Trial) -> None:
        """For good. It needn't wait."""

    def close(self) -> None: ...
