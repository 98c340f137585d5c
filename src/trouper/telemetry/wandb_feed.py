"""Handing a run's rows to the process that talks to W&B. Nothing that befalls that process can hold training up."""

import json
import logging
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import psutil

from trouper.errors import JobError
from trouper.telemetry.observer import Observer, Row
from trouper.telemetry.settings import WandbSettings

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = {"succeeded": 240}  # which has a video and the policy to send
_SECONDS_TO_FINISH_OTHERWISE = 20
_LONGEST_TAG = 64


def require_wandb() -> None:
    if not find_spec("wandb"):
        message = 'tracking.wandb needs wandb, which is not installed; run: pip install "trouper[wandb]"'
        raise JobError(message, ("tracking", "wandb"))


class _Feed(Observer):
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        self._messages: SimpleQueue[dict[str, Any]] = SimpleQueue()
        threading.Thread(target=self._pass_on, daemon=True).start()

    def begin(self, env_steps: int) -> None:
        self.send(begin=env_steps)

    def row(self, row: Row) -> None:
        self.send(row=row)

    def send(self, **message: Any) -> None:
        self._messages.put(message)

    def _pass_on(self) -> None:
        pipe, message = self._process.stdin, dict[str, Any]()
        assert pipe is not None
        try:
            with pipe:
                while "end" not in message:
                    pipe.write(json.dumps(message := self._messages.get()).encode() + b"\n")
                    pipe.flush()
        except OSError:
            log.warning("W&B tracking has stopped, and training goes on; metrics.jsonl holds every row")
            while "end" not in message:
                message = self._messages.get()


@contextmanager
def wandb_feed(
    settings: WandbSettings, run: Path, name: str, config: dict[str, Any], copy_policy: Callable[[Path], None]
) -> Iterator[Observer]:
    """The run folder keeps the W&B run's id, so that a resume goes on with it.

    `copy_policy` fills a folder with the files to send when the run has succeeded.
    """
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "trouper.telemetry.wandb_tracker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # out of the reach of Ctrl-C
    )
    feed, status = _Feed(process), "interrupted"
    try:
        feed.send(run=str(run), id=_run_id(run / "wandb-id"), settings=_chosen(settings, name), config=config)
        yield feed
        status = "succeeded"
    except Exception:
        status = "failed"
        raise
    finally:
        with tempfile.TemporaryDirectory(prefix="trouper-") as policy:
            try:
                if status == "succeeded":
                    copy_policy(Path(policy))
            except OSError as error:
                log.warning(f"W&B gets no policy: {error}")
            feed.send(end=status, policy=policy)
            _await(process, _SECONDS_TO_FINISH.get(status, _SECONDS_TO_FINISH_OTHERWISE))


def _chosen(settings: WandbSettings, name: str) -> dict[str, Any]:
    """What the job leaves out comes from W&B's own variables."""
    if long := [tag for tag in settings.tags if len(tag) > _LONGEST_TAG]:
        log.warning(f"W&B takes tags of up to {_LONGEST_TAG} characters, so it gets only the start of {long[0]!r}")
    return settings.model_dump() | {
        "project": settings.project or os.environ.get("WANDB_PROJECT") or "trouper",
        "name": settings.name or os.environ.get("WANDB_NAME") or name,
        "tags": [tag[:_LONGEST_TAG] for tag in settings.tags if tag] or None,
    }


def _run_id(file: Path) -> str:
    with suppress(OSError, ValueError):
        if (saved := file.read_text().strip()).isalnum():
            return saved
    fresh = secrets.token_hex(8)
    with suppress(OSError):  # The runner is about to find the disk full too, and will say so.
        file.write_text(fresh + os.linesep)
    return fresh


def _await(process: "subprocess.Popen[bytes]", seconds: float) -> None:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        log.warning(f"W&B did not finish within {seconds} s; `wandb sync` can send what is in the run folder's wandb/")
    finally:
        if process.poll() is None:
            with suppress(psutil.Error):
                for member in [*(tracker := psutil.Process(process.pid)).children(recursive=True), tracker]:
                    with suppress(psutil.Error):
                        member.kill()
            process.wait()
