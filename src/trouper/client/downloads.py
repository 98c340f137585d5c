"""Writing a downloaded run folder. The server is not trusted with where files go."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from trouper.bundles import stays_inside
from trouper.client.connection import Aborted
from trouper.errors import JobError, RunError
from trouper.v1.job_service_pb2 import DownloadJobResponse

_TRIES = 4


def save(start: Callable[[], Iterable[DownloadJobResponse]], out: Path) -> None:
    """It leaves nothing unless every file arrived whole."""
    try:
        if not (new := not out.exists()) and (not out.is_dir() or any(out.iterdir())):
            raise JobError(f"{out} exists and is not an empty folder; choose another --out")
        out.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".download-", dir=out))
    except OSError as error:
        raise JobError(f"can't make {out}: {error.strerror}; choose another --out") from error
    try:
        for made in _received(start, draft).iterdir():
            made.rename(out / made.name)
    except ConnectionError:
        raise
    except OSError as error:
        raise RunError(f"can't write in {out}: {error.strerror}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if new:
            with suppress(OSError):  # It stays if it holds the files.
                out.rmdir()


def _received(start: Callable[[], Iterable[DownloadJobResponse]], draft: Path) -> Path:
    for _ in range(_TRIES - 1):
        with suppress(Aborted):
            return _write(start(), draft / "run")
    return _write(start(), draft / "run")


def _write(pieces: Iterable[DownloadJobResponse], folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for (name, expected), of_file in groupby(pieces, lambda piece: (piece.path, piece.sha256)):
        if not stays_inside(name):
            raise RunError(f"the server sent {name!r:.100}, which lies outside the run folder; nothing was kept")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        checksum = hashlib.sha256()
        with (folder / name).open("wb") as file:
            for piece in of_file:
                checksum.update(piece.data)
                file.write(piece.data)
        if checksum.hexdigest() != expected:
            raise RunError(f"{name} is damaged on the server's storage; --path downloads other files without it")
    return folder
