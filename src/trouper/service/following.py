"""Following jobs for the streams. Those that watch one job share their reads, and don't all wake at once."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from functools import lru_cache

from trouper.service import messages
from trouper.service.jobs.errors import Outage
from trouper.service.jobs.record import Record
from trouper.service.jobs.store import Store
from trouper.v1.job_service_pb2 import WatchJobResponse

_FRESH_SECONDS = 0.1
_PAUSE_SECONDS = _FRESH_SECONDS, 0.9  # None is shorter, so a stream never gets an older job than it has seen.


class Follower:
    def __init__(self, store: Store) -> None:
        self._store, self.leaving = store, threading.Event()
        self._recent = lru_cache(maxsize=512)(lambda job_id, _: store.get(job_id))
        self._page = lru_cache(maxsize=32)(self._read_page)

    def states(self, job_id: str, wanted: Callable[[], bool]) -> Iterator[Record]:
        """The job again and again, until it has ended or the client has gone."""
        yield (job := self._store.get(job_id))
        while not job.state.ended and wanted():
            if self.leaving.wait(random.uniform(*_PAUSE_SECONDS)):
                raise Outage("the server is stopping; call again with after_sequence")
            yield (job := self._recent(job_id, time.monotonic() // _FRESH_SECONDS))

    def events(self, job_id: str, after: int, until: int) -> Iterator[WatchJobResponse]:
        while after < until and (page := self._page(job_id, after, until)):
            yield from page
            after = page[-1].sequence

    def _read_page(self, job_id: str, after: int, until: int) -> list[WatchJobResponse]:
        return [messages.event(event) for event in self._store.events(job_id, after, until)]
