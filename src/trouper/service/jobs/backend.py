"""The little that the store needs from a database: cells of text, ordered lists, and one atomic write."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

FIRST, LAST = -(2**53), 2**53  # beyond every position. Redis holds positions as doubles.


@dataclass
class Write:
    """It happens whole, if each cell in `expected` still holds that. None is an absent cell."""

    expected: dict[str, str | None] = field(default_factory=dict)
    cells: dict[str, str | None] = field(default_factory=dict)
    removed: list[tuple[str, int, int]] = field(default_factory=list)  # list, first and last position
    added: list[tuple[str, int, str]] = field(default_factory=list)  # list, position, item; after the removals
    uses_reserve: bool = False  # whether even a full store must take it, so that jobs can end and be deleted


class Backend(Protocol):
    """Any method may raise `Outage`, and then a write may or may not have happened."""

    place: str  # where the database is, with no password

    def now(self) -> float:
        """By the one clock that every server shares."""

    def read(self, names: Sequence[str]) -> list[str | None]: ...

    def scan(self, name: str, after: int, limit: int) -> list[tuple[int, str]]:
        """A list's next positions and items. No position or item occurs twice in a list."""

    def count(self, name: str) -> int: ...

    def write(self, write: Write) -> bool:
        """Says whether it happened. Even an empty one raises `NoRoom` or `Outage` if the database can't be written."""

    def settle(self) -> None:
        """Waits until what has been written would outlive the database's process."""

    def close(self) -> None: ...
