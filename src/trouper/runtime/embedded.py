"""Starting a private, one-node Ray that only this machine can reach."""

import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from trouper.errors import RunError
from trouper.machine import usable_memory

log = logging.getLogger(__name__)

_LEAST_STORE_BYTES = 128 * 2**20
_LONGEST_TEMP_FOLDER = 18  # Ray's sockets lie 85 characters below it, and macOS allows 103
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_OTHER_CLUSTERS = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", "RAY_AUTH_TOKEN_PATH")


@dataclass(frozen=True)
class Head:
    token: str
    _process: "subprocess.Popen[str]"
    _errors: IO[str]

    def address(self) -> str:
        """Waits until the cluster is up."""
        assert self._process.stdout is not None
        if address := self._process.stdout.readline().strip():
            return str(address)
        self._errors.seek(0)
        details = self._errors.read()[-2000:]
        raise RunError(f"Ray failed to start; resources.actors=0 trains without it.\n{details}")


@contextmanager
def embedded_head(workers: int, gpus: int, bytes_in_flight: int) -> Iterator[Head]:
    """Starts the head in a session of its own, where a terminal's Ctrl-C doesn't reach it."""
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
    scratch = tempfile.mkdtemp(prefix="trouper-", dir=None if short else "/tmp")
    store_folder, store_bytes = place_object_store(bytes_in_flight, Path("/dev/shm"), Path(scratch))
    token = secrets.token_hex(32)  # other users of this machine can reach loopback
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_CLUSTERS}
    arguments = (os.getpid(), workers, gpus, scratch, store_folder, store_bytes)
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(  # Leaving this block closes the head's input and waits for its clean-up.
            [sys.executable, "-P", "-m", "trouper.runtime.head", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            cwd=scratch,  # A user's `random.py` or `ray.py` must not shadow what Ray's processes import.
            env={**inherited, **_SETTINGS, **_absolute_python_path(), "RAY_AUTH_TOKEN": token},
            start_new_session=True,
        ) as process,
    ):
        yield Head(token, process, errors)


def _absolute_python_path() -> dict[str, str]:
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders))} if any(folders) else {}


def place_object_store(bytes_in_flight: int, shared_memory: Path, fallback: Path) -> tuple[Path, int]:
    """The folder and size of Ray's object store: with room for twice what can be in flight, so none spills."""
    size = min(_LEAST_STORE_BYTES + 2 * bytes_in_flight, max(_LEAST_STORE_BYTES, usable_memory() // 2))
    if not shared_memory.is_dir():
        return fallback, size
    free = shutil.disk_usage(shared_memory).free
    if free < size:
        wanted = -(-size // 2**30)
        log.warning(
            f"{shared_memory} has {free // 2**20} MB free and this job wants {size // 2**20} MB, so large "
            f"fragments will pass through the disk. In Docker, add --shm-size={wanted}g."
        )
        return fallback, size
    return shared_memory, size
