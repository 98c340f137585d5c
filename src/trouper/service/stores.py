"""Opening the job store, and the storage for run folders that goes with it."""

import json
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from trouper.errors import JobError
from trouper.jobs.archive import Archive
from trouper.jobs.backend import Backend
from trouper.jobs.sqlite_backend import SqliteBackend
from trouper.jobs.store import Store


@contextmanager
def opened_store(redis: str | None, data: Path) -> Iterator[Store]:
    with closing(_backend(redis, data)) as backend:
        yield Store(backend)


def _backend(redis: str | None, data: Path) -> Backend:
    if not redis:
        return SqliteBackend(data / "jobs.sqlite")
    from trouper.jobs.redis_backend import RedisBackend

    (backend := RedisBackend(redis)).warn_of_unsafe_settings()
    return backend


def agreed_archive(store: Store, runs: str | None, data: Path) -> Archive:
    """Servers that share a store must see the same files, by whatever path. The first leaves a mark among them."""
    archive, own_mark = Archive.at(runs or str(data / "runs")), f".store-{secrets.token_hex(8)}"
    archive.write(own_mark, b"")
    url, mark = json.loads(store.agree("runs", json.dumps([archive.url, own_mark])))
    if mark != own_mark:
        archive.remove([own_mark])
    if archive.holds(mark) or (not runs and (archive := Archive.at(url)).holds(mark)):
        return archive
    raise JobError(
        f"this store's run folders were first kept at {url}, and {archive.url} lacks the file {mark} that marks them. "
        "Give --runs the storage that all its servers share. If the run folders are gone for good, make that file"
    )
