"""Calling a function in a subprocess, because it may run an env, import torch, or hang."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trouper.service.jobs.server_context import ServerContext, python


class NoAnswer(Exception):
    """The call took too long, or is no longer wanted."""


class Crashed(Exception):
    """The subprocess ended with no result. The message is the last that it printed."""


def ask(
    context: ServerContext,
    module: str,
    question: dict[str, Any],
    seconds: float,
    wanted: Callable[[], bool] = lambda: True,
) -> dict[str, Any]:
    with (
        tempfile.TemporaryFile("w+") as given,
        tempfile.TemporaryFile("w+") as answer,
        tempfile.TemporaryFile("w+", errors="replace") as printed,
    ):
        json.dump(question, given)
        given.seek(0)
        process = subprocess.Popen(
            python(module),
            stdin=given,
            stdout=answer,
            stderr=printed,
            env=context.secrets.environment(),
            start_new_session=True,
        )
        deadline = time.monotonic() + seconds
        try:
            with context.memory.watching(process.pid) as watched:
                while process.poll() is None:
                    if time.monotonic() > deadline or not wanted():
                        raise NoAnswer
                    time.sleep(0.02)
        finally:
            kill_group(process)
        if watched.excess or watched.crowding:
            raise Crashed(watched.excess or watched.crowding)
        answer.seek(0)
        with suppress(ValueError):
            return dict(json.load(answer))
        printed.seek(0)
        raise Crashed(f"{ending(process.returncode)}\n{context.secrets.hidden(printed.read())[-1000:]}".strip())


def answer(work: Callable[..., dict[str, Any]]) -> None:
    """The other side. What an env prints stays out of the answer."""
    threading.Thread(target=end_with, args=[os.getppid()], daemon=True).start()
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        json.dump(work(**json.load(sys.stdin)), output)
    os._exit(0)  # without waiting for an env's threads


def end_with(server: int, seconds: float = 0) -> None:
    """For a thread of a process that leads a session, which then has `seconds` to end by itself."""
    while os.getppid() == server:
        time.sleep(0.5)
    time.sleep(seconds)
    os.killpg(0, signal.SIGKILL)


def kill_group(process: "subprocess.Popen[bytes]") -> None:
    """For one that leads a session."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def ending(status: int) -> str:
    return f"ended by signal {-status}" if status < 0 else f"ended with status {status}"
