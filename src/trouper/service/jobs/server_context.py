"""What one server runs jobs with."""

import os
import secrets
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from trouper.secrecy import Secrets
from trouper.service.jobs.archive import Archive
from trouper.service.jobs.memory_limit import MemoryLimit
from trouper.service.jobs.permissions import Permissions
from trouper.service.jobs.store import Store

_LOCK = ".lock"


@dataclass(frozen=True)
class Limits:
    cpus: int | None  # for all jobs together, in place of those that there are
    queued: int  # for each user whose quota doesn't say
    job_cpus: int
    job_gpus: int
    retries: int
    lease_seconds: float
    runner_bytes: int | None = None
    keep_seconds: float | None = None  # for which a finished job is kept
    stop_seconds: float = 60  # in which a runner must save and end


@dataclass(frozen=True)
class ServerContext:
    """The stores, folders and settings that all parts of one server share."""

    store: Store
    archive: Archive
    work: Path  # this server's own folder, whose name is the server's
    ray: str | None
    permissions: Permissions
    limits: Limits
    secrets: Secrets
    memory: MemoryLimit

    @property
    def name(self) -> str:
        return self.work.name


def python(module: str, *words: str) -> list[str]:
    """With -P, so that a file in the working folder can't take the place of a module of ours."""
    return [sys.executable, "-P", "-m", module, *words]


@contextmanager
def work_folder(parent: Path) -> Iterator[tuple[Path, list[str]]]:
    """Also removes those of this machine's dead servers, and gives their names."""
    host, dead = socket.gethostname(), []
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(parent / f"{_LOCK}-{host}"):  # so that no new folder is seen before it is locked
        for other in parent.iterdir():
            if other.name.rpartition("-")[0] == host and other.is_dir():
                with suppress(Timeout), FileLock(other / _LOCK, blocking=False):
                    dead.append(other.name)
                    shutil.rmtree(other, ignore_errors=True)
        os.mkdir(own := parent / f"{host}-{secrets.token_hex(4)}", 0o700)
        (lock := FileLock(own / _LOCK, thread_local=False)).acquire()
    try:
        yield own, dead
    except Exception:  # A server that failed to start has not taken their jobs over, so the next must find their names.
        for name in dead:
            (parent / name).mkdir(0o700, exist_ok=True)
        raise
    finally:
        shutil.rmtree(own, ignore_errors=True)
        lock.release()
