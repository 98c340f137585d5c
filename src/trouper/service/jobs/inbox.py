"""The messages and the output of one runner."""

import json
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import count
from typing import IO, Any

from trouper.service.jobs.assignment import Outcome
from trouper.service.jobs.outputs import Commit
from trouper.service.jobs.record import Record
from trouper.service.jobs.server_context import ServerContext
from trouper.service.jobs.store import StatusUpdate
from trouper.telemetry.observer import Progress
from trouper.telemetry.prometheus import JobReading
from trouper.training.allowance import Footprint

LONGEST_LINE, _LONGEST_CAUSE = 4000, 300
_LINES_A_REPORT = 1000  # Older ones are dropped.
_SECONDS_TO_START, _SECONDS_OF_SILENCE = 60, 2  # before its first message, and after each


class Inbox:
    """What the runner has sent, and the store has yet to take."""

    def __init__(self, context: ServerContext, job: Record) -> None:
        self.secrets, self._lock, self._numbers = context.secrets, threading.Lock(), count(job.lines + 1)
        self._update, self._lines = StatusUpdate(), deque[tuple[int, str]](maxlen=_LINES_A_REPORT)
        self.reading = JobReading(job.name, job.env, job.algorithm)
        self.reading.restarted((job.summary or {}).get("restarts", 0))
        self.heard_until = time.monotonic() + _SECONDS_TO_START
        self.footprint: Footprint | None = None
        self.outcome: tuple[Outcome, str] | None = None

    def read_messages(self, stream: IO[bytes]) -> None:
        with suppress(OSError, ValueError), stream:  # A runner that is killed may leave half a line.
            for line in stream:
                self._take(json.loads(line))

    def read_output(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(2**20):
                self.say(line.decode(errors="replace").rstrip("\r\n"))

    def say(self, text: str) -> None:
        with self._lock:
            self._lines.append((next(self._numbers), self.secrets.hidden(text)[:LONGEST_LINE]))

    def _take(self, message: dict[str, Any]) -> None:
        with self._lock:
            self.heard_until = time.monotonic() + _SECONDS_OF_SILENCE
            if progress := message.get("progress"):
                self._update.progress = {
                    key: value for key, value in progress.items() if key not in ("last", "ratings")
                }
                self.reading.progress(Progress(**progress))
            if row := message.get("row"):
                self._update.rows.append(row)
                self.reading.row(row)
            if commit := message.get("commit"):
                self._update.commit = Commit(**commit)
            if footprint := message.get("footprint"):
                inexact = self.secrets.hidden(footprint["inexact"])[:_LONGEST_CAUSE]
                self.footprint = Footprint(**footprint | {"inexact": inexact})
            if "restarts" in message:
                self.reading.restarted(message["restarts"])
            if "outcome" in message:
                self.outcome = message["outcome"], message["reason"]

    def peek(self) -> StatusUpdate:
        with self._lock:
            update = self._update
            return StatusUpdate(update.progress, list(update.rows), list(self._lines), update.commit)

    def stored(self, update: StatusUpdate) -> None:
        with self._lock:
            del self._update.rows[: len(update.rows)]
            while update.lines and self._lines and self._lines[0][0] <= update.lines[-1][0]:
                self._lines.popleft()
            if update.commit is self._update.commit:
                self._update.commit = None
