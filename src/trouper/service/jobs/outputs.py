"""What the store holds beside a job's record: its files, events, history and log."""

from typing import Any

from pydantic import Field

from trouper.service.jobs.data import Data
from trouper.service.jobs.record import State


class StoredFile(Data):
    key: str  # in the archive
    size: int
    sha256: str


class Commit(Data):
    """A run folder as it stood at one moment."""

    files: dict[str, StoredFile] = Field(default_factory=dict)  # by path in the folder
    folder: str = ""  # as in `Record`
    summary: dict[str, Any] | None = None

    @property
    def keys(self) -> set[str]:
        return {file.key for file in self.files.values()}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())


class Event(Data):
    """A change of state, or else a row of metrics."""

    sequence: int
    time: float
    state: State | None = None
    reason: str = ""
    row: dict[str, Any] | None = None


class Note(Data):
    """A line of a job's history."""

    sequence: int
    time: float
    text: str


class Line(Data):
    sequence: int
    time: float
    attempt: int
    text: str
