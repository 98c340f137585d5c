"""Copying a runner's own folder into the archive, beside training. The copy counts only once its commit is stored."""

import hashlib
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from trouper.service.jobs.archive import Archive
from trouper.service.jobs.errors import Missing, Outage
from trouper.service.jobs.outputs import Commit, StoredFile
from trouper.storage.files import link_or_copy
from trouper.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_UNCHANGING = "checkpoints/"
_SUMMARY_KEYS = (
    "env_steps",
    "updates",
    "mean_return",
    "eval_return",
    "steps_per_second",
    "weights_sha256",
    "restarts",
    "exact",
    "inexact_reasons",
    "diagnoses",
)
_Stamp = tuple[int, int, int]  # inode, size and time, one of which changes if the file does


@dataclass(frozen=True)
class _Snapshot:
    number: int
    folder: Path
    stamps: dict[str, _Stamp]
    summary: dict[str, Any] | None


class Publisher:
    """No key that a commit names is ever written again. So a file that grows is stored under a new key each time."""

    def __init__(
        self, run: RunFolder, scratch: Path, archive: Archive, prefix: str, offer: Callable[[Commit], None]
    ) -> None:
        self._run, self._scratch, self._archive, self._prefix, self._offer = run, scratch, archive, prefix, offer
        self._numbers, self._stored, self._used = count(1), dict[str, tuple[_Stamp, StoredFile]](), set[str]()
        self._waiting: _Snapshot | None = None
        self._changed, self._closing = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def publish(self) -> None:
        """Returns at once. If the archive is slower than the checkpoints come, it passes over some."""
        snapshot = self._snapshot()
        with self._changed:
            skipped, self._waiting = self._waiting, snapshot
            self._changed.notify()
        if skipped:
            shutil.rmtree(skipped.folder)

    def finish(self) -> Commit | None:
        """Stores every file under its own name, which makes the prefix an ordinary run folder."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        return self._store(self._snapshot(), last=True) if self._run.job_file.exists() else None

    def _snapshot(self) -> _Snapshot:
        number, stamps, summary = next(self._numbers), {}, self._run.summary()
        (folder := self._scratch / f"snapshot-{number}").mkdir()
        for name in _files(self._run.path):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # W&B's come and go.
                found = (source := self._run.path / name).stat()
                (link_or_copy if name.startswith(_UNCHANGING) else shutil.copyfile)(source, folder / name)
                stamps[name] = found.st_ino, found.st_size, found.st_mtime_ns
        kept = {key: summary[key] for key in _SUMMARY_KEYS if key in summary}
        return _Snapshot(number, folder, stamps, kept if summary else None)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                snapshot, self._waiting = self._waiting, None
            if self._closing or not snapshot:
                return
            try:
                self._offer(self._store(snapshot, last=False))
            except (Outage, OSError) as error:
                log.warning(f"a checkpoint was not stored, and training goes on: {error}")
            shutil.rmtree(snapshot.folder, ignore_errors=True)

    def _store(self, snapshot: _Snapshot, last: bool) -> Commit:
        stored = {}
        for name, stamp in snapshot.stamps.items():
            own_key, (old_stamp, file) = f"{self._prefix}/{name}", self._stored.get(name, (None, None))
            if not file or stamp != old_stamp or (last and file.key != own_key):
                plain = (last or name.startswith(_UNCHANGING)) and own_key not in self._used
                key = own_key if plain else f"{self._prefix}/.{snapshot.number}/{name}"
                file = _described(snapshot.folder / name, key)
                self._archive.put(snapshot.folder / name, key)
            stored[name] = stamp, file
        self._stored, files = stored, {name: file for name, (_, file) in stored.items()}
        self._used |= {file.key for name, file in files.items() if name.startswith(_UNCHANGING)}
        whole = all(file.key == f"{self._prefix}/{name}" for name, file in files.items())
        return Commit(files=files, folder=self._prefix * whole, summary=snapshot.summary)


def restore(commit: Commit, archive: Archive, run: RunFolder) -> None:
    """A checkpoint that lacks a file is left for the resume, which passes over it and says so."""
    for name, file in commit.files.items():
        try:
            archive.fetch(file, run.path / name)
        except Missing as missing:
            if not name.startswith(_UNCHANGING):
                raise
            log.warning(str(missing))


def _files(run: Path) -> Iterator[str]:
    """Without drafts, locks and links."""
    for folder, inner, names in os.walk(run):
        inner[:] = [name for name in inner if not name.startswith((".", "damaged-"))]
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from (path.relative_to(run).as_posix() for path in paths if path.is_file() and not path.is_symlink())


def _described(path: Path, key: str) -> StoredFile:
    with path.open("rb") as file:
        return StoredFile(key=key, size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())
