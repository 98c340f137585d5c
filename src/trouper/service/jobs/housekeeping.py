"""Deleting the finished jobs that have been kept for long enough, and removing the files of deleted jobs."""

import logging
import threading
from contextlib import suppress

from trouper.service.jobs.backend import FIRST
from trouper.service.jobs.errors import NoSuchJob, Outage, WrongState
from trouper.service.jobs.record import Record
from trouper.service.jobs.server_context import ServerContext
from trouper.service.jobs.store import Store
from trouper.service.users.audit import THE_SERVER, Change
from trouper.units import format_seconds

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 30


def keep_house(context: ServerContext, leaving: threading.Event) -> None:
    """For a thread of its own."""
    kept = context.limits.keep_seconds
    while not leaving.wait(min(_PAUSE_SECONDS, kept or _PAUSE_SECONDS)):
        with suppress(Outage):
            if kept:
                delete_expired(context.store, kept)
            while context.store.empty_trash(context.archive.remove_job) and not leaving.is_set():
                pass


def delete_expired(store: Store, kept_seconds: float) -> None:
    """A job stays while another that continues from it may still need its checkpoint."""
    cutoff, details = store.now() - kept_seconds, f"it had been finished for {format_seconds(kept_seconds)}"
    if not (found := store.ended_before(cutoff, FIRST)):
        return
    parents = store.awaited_parents()

    def require_expired(job: Record) -> None:
        if job.ended is None or job.ended > cutoff:
            raise WrongState(f"job {job.id} has been resumed meanwhile")

    while found:
        for job_id in (job_id for _, job_id in found if job_id not in parents):
            change = Change(user=THE_SERVER, action="deleted job", target=job_id, details=details)
            with suppress(NoSuchJob, WrongState):
                store.delete(job_id, change, require_expired)
                log.info(str(change))
        found = store.ended_before(cutoff, found[-1][0])
