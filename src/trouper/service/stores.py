"""Opening the job store, and the storage for run folders that goes with it."""

import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from trouper.errors import JobError
from trouper.service.jobs.archive import Archive
from trouper.service.jobs.errors import Missing
from trouper.service.jobs.sqlite_backend import SqliteBackend
from trouper.service.jobs.store import Store

log = logging.getLogger(__name__)

_MARK = ".store-"


@contextmanager
def opened_store(redis: str | None, data: Path, may_lose_jobs: bool = False) -> Iterator[Store]:
    if not redis:
        with closing(SqliteBackend(data / "jobs.sqlite")) as file:
            yield Store(file)
        return
    from trouper.service.jobs.redis_backend import RedisBackend

    with closing(RedisBackend(redis)) as backend:
        if not (risk := backend.risk()):
            backend.warn_of_late_syncs()
        elif may_lose_jobs:
            log.warning(risk)
        else:
            raise JobError(f"{risk}. To use it as it is, add --allow-volatile-redis")
        yield Store(backend)


def agreed_archive(store: Store, runs: str | None, data: Path, may_lose_jobs: bool = False) -> Archive:
    """Servers that share a store must see the same files, by whatever path. The first leaves a mark among them.

    The mark says where its store is, which is how a store that has come back empty is told from a new one.
    """
    archive = Archive.at(runs or str(data / "runs"))
    url, mark = json.loads(store.agreed("runs") or _leave_mark(store, archive, may_lose_jobs))
    if not runs and not archive.holds(mark):
        archive = Archive.at(url)
    if not archive.holds(mark):
        raise JobError(
            f"this store's run folders were first kept at {url}, and {archive.url} lacks the file {mark} that marks "
            "them. Give --runs the storage that all its servers share. If the run folders are gone for good, make "
            "that file"
        )
    if _place_in(archive, mark) != store.place:
        archive.write(mark, store.place.encode())
    return archive


def _leave_mark(store: Store, archive: Archive, may_lose_jobs: bool) -> str:
    earlier = [name for name in archive.names() if name.startswith(_MARK) and _place_in(archive, name) == store.place]
    if earlier and not store.agreed("runs"):  # Another new server may have left it just now.
        loss = f"the job store at {store.place} is empty, but the run folders at {archive.url} show that it was in use"
        if not may_lose_jobs:
            raise JobError(f"{loss}. Restore it from a backup. To begin a new store, delete {earlier[0]} there")
        log.warning(f"{loss}; its jobs are lost")
        archive.remove(earlier)
    own = f"{_MARK}{secrets.token_hex(8)}"
    archive.write(own, b"")
    offer = json.dumps([archive.url, own])
    if (agreed := store.agree("runs", offer)) != offer:
        archive.remove([own])
    return agreed


def _place_in(archive: Archive, mark: str) -> str:
    with suppress(Missing):
        return b"".join(archive.pieces(mark)).decode(errors="replace")
    return ""
