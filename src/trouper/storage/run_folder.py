"""The run folder."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trouper.errors import JobError, RunError
from trouper.secrecy import Secrets
from trouper.storage.checkpoints import Checkpoint, Checkpoints
from trouper.storage.files import append_row, read_rows, replace_file, replace_rows, sync

FORMAT_VERSION = 1
_LOCK = ".lock"
_LEFTOVERS = _LOCK, ".job.yaml.part"  # of a run that died before it had written anything


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()  # An env may change the working folder.
        self.job_file = self.path / "job.yaml"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._metrics = self.path / "metrics.jsonl"
        self._events = self.path / "events.jsonl"
        self.secrets: Secrets | None = None  # those of its job, which an env's error may quote

    @staticmethod
    def existing(path: str | os.PathLike[str]) -> "RunFolder":
        folder = RunFolder(path)
        if not (os.path.isfile(folder.job_file) or os.path.isdir(folder.checkpoints.folder)):
            raise JobError(f"{path} is not a run folder: give the folder that holds job.yaml and checkpoints/")
        return folder

    def require_unused(self) -> None:
        with self._writable():
            if self.job_file.exists():
                raise JobError(f"{self.path} already holds a run; choose another --out, or `trouper resume` that one")
            if self.path.exists() and any(entry.name not in _LEFTOVERS for entry in self.path.iterdir()):
                raise JobError(f"{self.path} already exists and is not empty; choose another --out")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder if need be, and keeps every other process from writing to it."""
        lock = FileLock(self.path / _LOCK, blocking=False)
        with self._writable():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise JobError(f"another process is training in {self.path}; stop it, or let it end") from None
        try:
            yield
        finally:
            lock.release()

    def wait_until_free(self, seconds: float) -> None:
        with suppress(Timeout), FileLock(self.path / _LOCK, timeout=seconds):
            pass

    def write_job(self, text: str) -> None:
        replace_file(self.job_file, text)

    def write_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps(
            {**self._without_secrets(summary), "format_version": FORMAT_VERSION}, indent=2, allow_nan=False
        )
        try:
            replace_file(self.path / "summary.json", text + "\n")
        except OSError:
            if summary["status"] != "failed":
                raise
            with (self.path / "summary.json").open("r+", encoding="utf-8") as file:  # A full disk has no other room.
                file.truncate(file.write(text + "\n"))

    def summary(self) -> dict[str, Any]:
        """Empty if there is none."""
        return self._read("summary.json")

    def write_provenance(self, provenance: dict[str, Any]) -> None:
        text = json.dumps({"run_folder": os.path.abspath(self.path), **provenance}, indent=2)
        replace_file(self.path / "provenance.json", text + "\n")

    def provenance(self) -> dict[str, Any]:
        """Empty if there is none."""
        return self._read("provenance.json")

    def add_event(self, event: str, **details: Any) -> None:
        append_row(self._events, {"event": event, **self._without_secrets(details), "time": round(time.time(), 3)})

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        return [row for row in read_rows(self._events) if row.get("event") in kinds]

    @property
    def restarts(self) -> int:
        return len(self.events("resumed", "lost"))

    @property
    def never_saved(self) -> bool:
        """Whether the run is known to have had no checkpoint, as opposed to having lost them."""
        recorded = bool(self.events("started")) or not self._metrics.exists()
        return recorded and not self.checkpoints.steps() and not self.events("checkpoint")

    def add_metrics(self, row: dict[str, Any]) -> None:
        append_row(self._metrics, row)

    def rows(self, until: float = math.inf) -> list[dict[str, Any]]:
        """Of the metrics, up to a step."""
        return [row for row in read_rows(self._metrics) if row.get("env_steps", 0) <= until]

    def copy_from(self, other: "RunFolder", checkpoint: Checkpoint) -> None:
        """Starts this folder with a checkpoint and its job, and the other's replay and rows up to there."""
        self.write_job(checkpoint.policy.job)
        for name in chain.from_iterable(checkpoint.segments or ()):
            self.checkpoints.segments.take(other.checkpoints.segments, name)
        self.checkpoints.save(checkpoint, keep=1)
        replace_rows(self._metrics, other.rows(checkpoint.policy.env_steps))

    def sync_logs(self) -> None:
        for path in (self._events, self._metrics):
            path.touch()
            sync(path)

    def unwritable(self, error: OSError) -> RunError:
        return RunError(f"can't write to {self.path}: {error}; make room, and resume")

    def rewind(self, env_steps: int) -> None:
        """Drops what was written after the checkpoint at this step, because it will be written again."""
        self.checkpoints.set_aside_after(env_steps)
        replace_rows(self._metrics, self.rows(env_steps))
        replace_rows(self._events, read_rows(self._events))

    def _without_secrets(self, fields: dict[str, Any]) -> dict[str, Any]:
        texts = {name: fields[name] for name in ("reason", "inexact_reasons") if fields.get(name)}
        if not texts:
            return fields
        hidden = (self.secrets or Secrets()).hidden
        return fields | {
            name: hidden(text) if name == "reason" else list(map(hidden, text)) for name, text in texts.items()
        }

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    @contextmanager
    def _writable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JobError(f"can't use {self.path} as a run folder: {error.strerror}; choose another") from None
