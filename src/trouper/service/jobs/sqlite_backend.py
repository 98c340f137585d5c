"""The store in one file, for the servers of one machine."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trouper.service.jobs.backend import Write
from trouper.service.jobs.errors import NoRoom, Outage
from trouper.service.jobs.host_claim import HostClaim
from trouper.service.jobs.reserve import Reserve

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS cells (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS items (
    list TEXT, position INTEGER, item TEXT NOT NULL, PRIMARY KEY (list, position)
) WITHOUT ROWID;
"""
# Each answers in one row, because Python gives up its lock for every row, and may wait milliseconds to get it back.
_READ = "SELECT json_group_object(name, value) FROM cells WHERE name IN (SELECT value FROM json_each(?))"
_SCAN = """SELECT json_group_array(json_array(position, item))
FROM (SELECT position, item FROM items WHERE list = ? AND position > ? ORDER BY position LIMIT ?)"""


class _Connection:
    def __init__(self, path: Path, claim: HostClaim) -> None:
        self._path, self._claim, self._lock = path, claim, threading.Lock()
        self._database: sqlite3.Connection | None = None

    @contextmanager
    def used(self) -> Iterator[sqlite3.Connection]:
        if self._claim.rival:
            raise Outage(f"a server on the host {self._claim.rival} has taken over {self._path}; stop one of the two")
        try:
            with self._lock:
                if self._database is None:
                    database = sqlite3.connect(self._path, timeout=5, isolation_level=None, check_same_thread=False)
                    database.executescript(_SCHEMA)
                    self._database = database
                yield self._database
        except (sqlite3.DatabaseError, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise _no_room(self._path) from None
            raise Outage(f"the job store {self._path} can't be used: {error}") from None

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None


class SqliteBackend:
    """Reads have a connection of their own, so that none waits for the disk behind a write."""

    def __init__(self, path: Path) -> None:
        self._path, self.place = path, str(path)
        self._reserve = Reserve(path.with_name(f"{path.name}-reserve"))
        if not self._reserve.refill():  # A server must be able to start on a full disk.
            self._reserve.release_piece()
        self._claim = HostClaim(path.with_name(f"{path.name}-host"))
        self._reader, self._writer = _Connection(path, self._claim), _Connection(path, self._claim)

    def now(self) -> float:
        return time.time()

    def read(self, names: Sequence[str]) -> list[str | None]:
        with self._reader.used() as database:
            return _read(database, names)

    def scan(self, name: str, after: int, limit: int) -> list[tuple[int, str]]:
        with self._reader.used() as database:
            found = database.execute(_SCAN, (name, after, limit)).fetchone()[0]
        return sorted(map(tuple, json.loads(found)))

    def count(self, name: str) -> int:
        with self._reader.used() as database:
            return int(database.execute("SELECT count(*) FROM items WHERE list = ?", (name,)).fetchone()[0])

    def write(self, write: Write) -> bool:
        if not write.uses_reserve:
            return self._write(write)
        with suppress(NoRoom):
            return self._write(write)
        while True:
            with suppress(NoRoom), self._writer.used() as database:
                database.execute("PRAGMA wal_checkpoint(RESTART)")  # The log's file is then used again from its start.
            try:
                return self._write(write)
            except NoRoom:
                with self._writer.used():
                    if not self._reserve.release_piece():
                        raise

    def _write(self, write: Write) -> bool:
        with self._writer.used() as database, database:
            if not (write.uses_reserve or self._reserve.refill()):
                raise _no_room(self._path)
            database.execute("BEGIN IMMEDIATE")
            if _read(database, list(write.expected)) != list(write.expected.values()):
                return False
            for name, value in write.cells.items():
                if value is None:
                    database.execute("DELETE FROM cells WHERE name = ?", (name,))
                else:
                    database.execute("REPLACE INTO cells VALUES (?, ?)", (name, value))
            database.executemany("DELETE FROM items WHERE list = ? AND position BETWEEN ? AND ?", write.removed)
            database.executemany("REPLACE INTO items VALUES (?, ?, ?)", write.added)
            return True

    def settle(self) -> None:
        """Each write is synced as it is made."""

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
        self._claim.close()


def _no_room(path: Path) -> NoRoom:
    return NoRoom(f"the disk of the job store {path} is full; make room with `trouper jobs delete`")


def _read(database: sqlite3.Connection, names: Sequence[str]) -> list[str | None]:
    found = json.loads(database.execute(_READ, (json.dumps(list(names)),)).fetchone()[0])
    return [found.get(name) for name in names]
