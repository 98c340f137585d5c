"""Who has changed which job or user. An entry is stored in the same write as its change."""

from trouper.service.jobs.backend import FIRST, Write
from trouper.service.jobs.data import Data
from trouper.service.jobs.database import Database

KEPT_ENTRIES = 100_000
THE_SERVER = "(server)"  # which is no user's name


class Change(Data):
    user: str
    action: str  # such as "paused job"
    target: str  # a job's id or a user's name
    details: str = ""

    def __str__(self) -> str:
        return f"{self.user} {self.action} {self.target}" + f": {self.details}" * bool(self.details)


class Entry(Change):
    sequence: int
    time: float


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, write: Write, change: Change) -> None:
        last = self._database.cell("audited")
        entry = Entry(sequence=int(last or 0) + 1, time=self._database.now(), **dict(change))
        write.expected["audited"], write.cells["audited"] = last, str(entry.sequence)
        write.added.append(("audit", -entry.sequence, entry.model_dump_json()))
        if entry.sequence > KEPT_ENTRIES:
            write.removed.append(("audit", KEPT_ENTRIES - entry.sequence, 0))

    def page(self, before: int | None, size: int) -> list[Entry]:
        """The newest entries whose sequence numbers are below `before`."""
        found = self._database.scan("audit", FIRST if before is None else -before, size)
        return [Entry.model_validate_json(item) for _, item in found]
