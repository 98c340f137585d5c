"""Keeping a SQLite store to one host at a time. Its log lives in shared memory, so two hosts would corrupt it.

The file holds the host's name and a time, which is renewed while a server runs. A lock would not do, because many
network mounts keep locks to each host.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from trouper.errors import JobError

_RENEWAL_SECONDS, _SECONDS_TO_WATCH = 1, 4
_LENGTH = 300  # It is fixed, so that a renewal needs no room on the disk.


class HostClaim:
    def __init__(self, path: Path) -> None:
        self._path, self._host = path, socket.gethostname()
        self.rival: str | None = None  # a host that has taken the store while this one was stalled
        before = self._read()
        if self._other_host(before):
            time.sleep(_SECONDS_TO_WATCH)
            if (after := self._read()) != before and (other := self._other_host(after)):
                raise JobError(
                    f"a server on the host {other} has the job store in {path.parent} open, and SQLite can't be "
                    "shared between hosts. Give each host its own --data, and share one queue with --redis"
                )
        self._renew()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="host-claim", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if not self.rival:
            with suppress(OSError):
                self._write("")

    def _keep(self) -> None:
        while not (self.rival or self._closed.wait(_RENEWAL_SECONDS)):
            with suppress(OSError):
                self.rival = self._other_host(self._read())
                if not self.rival:
                    self._renew()

    def _renew(self) -> None:
        self._write(f"{self._host} {time.time()}")

    def _other_host(self, claim: str) -> str | None:
        host = claim.rpartition(" ")[0]
        return host if host and host != self._host else None

    def _read(self) -> str:
        with suppress(FileNotFoundError):
            return self._path.read_text(errors="replace").strip()
        return ""

    def _write(self, claim: str) -> None:
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(claim.encode().ljust(_LENGTH))
