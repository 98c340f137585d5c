"""Where jobs' files are kept: a folder that the servers share, or any file system of fsspec's.

JOB/code.zip is a job's modules, and JOB/attempt-N/ is all that its Nth runner has stored.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from trouper.errors import JobError
from trouper.service.jobs.errors import Missing, Outage
from trouper.service.jobs.outputs import StoredFile
from trouper.storage.files import link_or_copy, sync, write_durably

PIECE_BYTES = 2**20


def attempt_key(job_id: str, token: int) -> str:
    return f"{job_id}/attempt-{token}"


def code_key(job_id: str) -> str:
    return f"{job_id}/code.zip"


class Archive:
    """A key is a path below its root. Any method may raise `Outage`."""

    def __init__(self, url: str) -> None:
        import fsspec

        if urlsplit(url).password or urlsplit(url).query:
            raise JobError("--runs may hold no password or query, since clients see it; use the environment for those")
        self.url = url if url.endswith("://") else url.rstrip("/")
        try:
            self._files, self._root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        except Exception as error:  # Each of fsspec's file systems has its own, and some connect here.
            lacks_s3 = isinstance(error, ImportError) and url.startswith("s3:")
            advice = (
                'run: pip install "trouper[s3]"' if lacks_s3 else "give a folder, or a URL such as s3://BUCKET/runs"
            )
            raise JobError(f"--runs {url} can't be used: {type(error).__name__}: {error}; {advice}") from None
        self._files.dircache.use_listings_cache = False  # Not every file system takes it as an argument.

    @staticmethod
    def at(place: str) -> "Archive":
        if "://" in place and not place.startswith("file://"):
            return Archive(place)
        return _Folder(os.path.abspath(os.path.expanduser(place.removeprefix("file://"))))

    def put(self, source: Path, key: str) -> None:
        """The source must never change."""
        self._store(key, lambda path: self._files.put_file(str(source), path))

    def write(self, key: str, content: bytes) -> None:
        self._store(key, lambda path: self._files.pipe_file(path, content))

    def names(self) -> list[str]:
        """Of the files and folders in the root."""
        with self._reaching(), suppress(FileNotFoundError):
            return [path.rstrip("/").rpartition("/")[2] for path in self._files.ls(self._root, detail=False)]
        return []

    def holds(self, key: str) -> bool:
        with self._reaching():
            try:
                self._files.info(self._path(key))
            except FileNotFoundError:
                return False
        return True

    def pieces(self, key: str) -> Iterator[bytes]:
        """At least one. Raises `Missing` too."""
        with self._reaching():
            try:
                with self._open(key) as file:
                    yield file.read(PIECE_BYTES)
                    yield from iter(lambda: file.read(PIECE_BYTES), b"")
            except FileNotFoundError:
                raise Missing(f"{self.url}/{key} is missing") from None

    def fetch(self, stored: StoredFile, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        checksum = hashlib.sha256()
        with target.open("wb") as file:
            for piece in self.pieces(stored.key):
                checksum.update(piece)
                file.write(piece)
        if checksum.hexdigest() != stored.sha256:
            raise Missing(f"{self.url}/{stored.key} fails its checksum")

    def remove(self, keys: Iterable[str]) -> None:
        with self._reaching():
            for key in keys:
                with suppress(FileNotFoundError):
                    self._remove(key)

    def remove_job(self, job_id: str) -> None:
        self.remove(self._keys(job_id))

    def sweep(self, job_id: str, token: int, kept: set[str]) -> None:
        """Removes what the attempts up to this one have left. A later attempt may be writing by now."""
        attempts = {key: re.match(r"\w+/attempt-(\d+)/", key) for key in self._keys(job_id)}
        self.remove(key for key, found in attempts.items() if found and int(found[1]) <= token and key not in kept)

    def _store(self, key: str, send: Callable[[str], object]) -> None:
        """It makes only the folders below the root, and only if they are missed: `makedirs` would create a bucket."""
        with self._reaching():
            with suppress(FileNotFoundError):
                send(self._path(key))
                return
            try:
                for folder in reversed(PurePosixPath(key).parents[:-1]):
                    if not self._files.exists(self._path(str(folder))):
                        self._files.mkdir(self._path(str(folder)), create_parents=False)
                send(self._path(key))
            except FileNotFoundError:
                raise Outage(f"there is no bucket or folder at {self.url}; correct --runs, or create it") from None

    def _keys(self, job_id: str) -> list[str]:
        with self._reaching():
            return [path.removeprefix(self._path("")) for path in self._files.find(self._path(job_id))]

    def _open(self, key: str) -> Any:
        return self._files.open(self._path(key), "rb", block_size=8 * PIECE_BYTES)

    def _remove(self, key: str) -> None:
        self._files.rm_file(self._path(key))

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (Missing, Outage):
            raise
        except Exception as error:  # Each of fsspec's file systems has its own.
            raise Outage(f"the run folders at {self.url} can't be used: {type(error).__name__}: {error}") from None


class _Folder(Archive):
    """It links where it can, syncs what it is given, and follows no link out of itself."""

    def __init__(self, path: str) -> None:
        from fsspec.implementations.local import LocalFileSystem

        self.url, self._root, self._files = path, path, LocalFileSystem()

    def put(self, source: Path, key: str) -> None:
        with self._adding(key) as target:
            link_or_copy(source, target)
            sync(target)

    def write(self, key: str, content: bytes) -> None:
        with self._adding(key) as target:
            write_durably(target, content)

    @contextmanager
    def _adding(self, key: str) -> Iterator[Path]:
        with self._reaching():
            (target := Path(self._path(key))).parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            yield target
            for folder in target.parents[: key.count("/") + 1]:
                sync(folder)

    def _open(self, key: str) -> Any:
        if (path := Path(self._path(key)).resolve()) != Path(self._root).resolve() / key:
            raise Missing(f"{self.url}/{key} has been replaced by a link")
        return path.open("rb")

    def _remove(self, key: str) -> None:
        (path := Path(self._path(key))).unlink()
        with suppress(OSError):  # Folders that are now empty go too.
            for folder in path.parents[: key.count("/")]:
                folder.rmdir()
