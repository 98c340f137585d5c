"""Opening a store of an earlier format. Any number of servers may do so at once, and any may die part of the way."""

import logging
from contextlib import suppress

from trouper.errors import JobError
from trouper.service.jobs import indexes
from trouper.service.jobs.backend import FIRST, Backend, Write
from trouper.service.jobs.database import Database
from trouper.service.jobs.errors import Outage
from trouper.service.jobs.outputs import Commit
from trouper.service.jobs.permissions import parent_of
from trouper.service.jobs.record import Record, State
from trouper.service.jobs.usage import count_usage

log = logging.getLogger(__name__)

FORMAT_VERSION = "2"
_UNDER_WAY = "2, in migration"  # which no server of format 1 writes to
_JOBS_A_WRITE = 100


def opened_database(backend: Backend) -> Database:
    while (version := backend.read(["format"])[0]) != FORMAT_VERSION:
        if version is None:
            backend.write(Write({"format": None}, {"format": FORMAT_VERSION}))
        elif version == "1":
            log.info(f"migrating the job store from format version 1 to {FORMAT_VERSION}")
            backend.write(Write({"format": "1"}, {"format": _UNDER_WAY, "migrated": str(FIRST)}, uses_reserve=True))
        elif version == _UNDER_WAY:
            try:
                _migrate_some(Database(backend, _UNDER_WAY))
            except Outage:
                if backend.read(["format"])[0] == _UNDER_WAY:  # Otherwise another server has just finished.
                    raise
        else:
            raise JobError(
                f"the job store has format version {version}, and this Trouper reads {FORMAT_VERSION}; upgrade Trouper"
            )
    return Database(backend, FORMAT_VERSION)


def _migrate_some(database: Database) -> None:
    """Format 2 adds owners, their usage, and the lists by owner and by the time of ending."""
    if (after := database.cell("migrated")) is None:
        return
    write, now = Write({"migrated": after}, uses_reserve=True), database.now()
    found = database.scan(indexes.by_name(None), int(after), _JOBS_A_WRITE)
    write.cells |= {"migrated": str(found[-1][0])} if found else {"migrated": None, "format": FORMAT_VERSION}
    for _, job_id in found:
        raw, text, commit = database.cells([f"{kind}/{job_id}" for kind in ("job", "text", "commit")])
        job = _from_version_1(Record.model_validate_json(raw or ""), text or "", commit or "{}", now)
        write.cells[f"job/{job.id}"] = job.model_dump_json()
        write.removed += [(name, position, position) for name, position, _ in indexes.places(job)]
        write.added += indexes.places(job)
        count_usage(database, write, None, job, now)
    database.write(write)


def _from_version_1(job: Record, text: str, commit: str, now: float) -> Record:
    job = job.but(run_bytes=Commit.model_validate_json(commit).size, queued=job.created)
    if job.state not in (State.SUCCEEDED, State.CANCELLED) and "continue_from" in text:
        with suppress(JobError):  # which is for its runner to report
            job = job.but(parent=parent_of(text))
    return job.but(lease=job.lease and job.lease.but(started=now, resized=now))
