"""Metric rows as a TensorBoard event file."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from trouper.telemetry.observer import Observer, Row


class TensorBoardLog(Observer):
    _records: Any = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def begin(self, env_steps: int) -> None:
        """Readers discard whatever earlier files in the folder hold past this step."""
        self.close()
        self._folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._records = RecordWriter((self._folder / name).open("wb"))
        self._write(file_version="brain.Event:2")
        self._write(step=env_steps + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def row(self, row: Row) -> None:
        values = [
            summary_pb2.Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if value is not None and name != "env_steps"
        ]
        self._write(step=row["env_steps"], summary=summary_pb2.Summary(value=values))

    def close(self) -> None:
        if self._records:
            with suppress(OSError):  # Each record was flushed, so a full disk has been reported already.
                self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()
