"""A backend that has been checked to hold a store of this format, and whose every write checks that again."""

import hashlib
from collections.abc import Iterator, Sequence

from trouper.service.jobs.backend import FIRST, Backend, Write
from trouper.service.jobs.errors import Outage

_PAGE = 10_000


class Database:
    """Its methods are those of `Backend`."""

    def __init__(self, backend: Backend, version: str) -> None:
        self._backend, self._version = backend, version
        self.now, self.scan, self.count, self.settle = backend.now, backend.scan, backend.count, backend.settle

    def cell(self, name: str) -> str | None:
        return self._backend.read([name])[0]

    def cells(self, names: Sequence[str]) -> list[str | None]:
        return self._backend.read(names)

    def items(self, name: str) -> Iterator[str]:
        after = FIRST
        while found := self.scan(name, after, _PAGE):
            yield from (item for _, item in found)
            if len(found) < _PAGE:
                return
            after = found[-1][0]

    def write(self, write: Write) -> bool:
        write.expected["format"] = self._version
        if self._backend.write(write):
            return True
        self.require_intact()
        return False

    def require_intact(self) -> None:
        if (version := self.cell("format")) is None:
            raise Outage(
                f"the job store at {self._backend.place} has come back empty, so it has lost its jobs. Restore it from "
                "a backup, or restart the server to begin a new one"
            )
        if version != self._version:
            raise Outage(
                f"the job store at {self._backend.place} now has format version {version}; restart this server"
            )


def hashed(text: str) -> str:
    """Users' text is never part of a key."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]
