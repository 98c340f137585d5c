"""Looking at a worker's process from outside, on its own node. This works however stuck the process is."""

import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass

import psutil

_READ_BYTES, _KEPT_BYTES = 2**16, 2**20  # of a worker's output: at each look, and in its file


@dataclass(frozen=True)
class WorkerProcess:
    """Where a worker's process and its output can be found."""

    node_id: str
    pid: int
    output: str  # the file that it prints to


@dataclass(frozen=True)
class ProbeRequest:
    """A request to read the state and the new output of one worker."""

    address: WorkerProcess
    offset: int  # up to which its output has been seen
    kill: bool = False
    last: bool = False  # The process is ending, so the end of its output matters most, and the file can go.


@dataclass(frozen=True)
class Activity:
    """The operating system's counters for a process, which show whether it is making progress."""

    is_stopped: bool  # as by SIGSTOP
    switches: int  # of its main thread, which stand still while that is blocked
    cpu_seconds: float  # with those of its children


@dataclass(frozen=True)
class ProbeResult:
    """The state and the new output of one worker."""

    activity: Activity | None  # None once it has ended
    text: str
    skipped: int  # bytes of output besides the text
    offset: int


def capture_output(node_id: str, folder: str) -> WorkerProcess:
    """Sends what this process and its children print to a file of their own. A pipe could fill up and block them."""
    descriptor, path = tempfile.mkstemp(prefix="trouper-worker-", suffix=".out", dir=folder)
    os.close(descriptor)
    with open(path, "ab") as file:
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            os.dup2(file.fileno(), number)
    return WorkerProcess(node_id, os.getpid(), path)


def probe(questions: list[ProbeRequest]) -> list[ProbeResult]:
    return [ProbeResult(_activity(question), *_output(question)) for question in questions]


def _activity(question: ProbeRequest) -> Activity | None:
    try:
        process = psutil.Process(question.address.pid)
        if question.kill:
            process.kill()
        seconds = sum(sum(member.cpu_times()[:4]) for member in [process, *process.children(recursive=True)])
        return Activity(process.status() == psutil.STATUS_STOPPED, sum(process.num_ctx_switches()), seconds)
    except psutil.Error:
        return None


def _output(question: ProbeRequest) -> tuple[str, int, int]:
    with suppress(OSError), open(question.address.output, "r+b") as file:
        size = file.seek(0, os.SEEK_END)
        start = question.offset if question.offset <= size else 0  # A script's `> /dev/stderr` empties the file.
        fresh = size - start
        file.seek(max(start, size - _READ_BYTES) if question.last else start)
        content = file.read(min(fresh, _READ_BYTES))
        if question.last:
            os.unlink(question.address.output)
        elif size > _KEPT_BYTES:
            size = file.truncate(0)
        elif fresh <= _READ_BYTES:  # Half a line waits for its other half.
            content = content[: max(content.rfind(b"\n"), content.rfind(b"\r")) + 1]
            fresh, size = len(content), start + len(content)
        return content.decode(errors="replace"), fresh - len(content), size
    return "", 0, question.offset
