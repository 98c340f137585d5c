"""The process of one attempt at a job. It never touches the store: its server does that for it, under its token.

Usage: python -m trouper.service.jobs.runner SOCKET ASSIGNMENT_FILE

Over the socket it sends a JSON message a line, and whenever its lease has been renewed, it is sent a line with the CPUs
that it may use.
"""

import json
import logging
import os
import selectors
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from trouper import bundles
from trouper.errors import ClusterLost, JobError, NoCluster, RunError
from trouper.service.jobs.archive import Archive, attempt_key, code_key
from trouper.service.jobs.assignment import Assignment, Outcome
from trouper.service.jobs.errors import Missing, Outage
from trouper.service.jobs.opening import opened
from trouper.service.jobs.outputs import Commit
from trouper.service.jobs.publisher import Publisher, restore
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.display import show_warnings
from trouper.telemetry.observer import Observer, Progress, Row
from trouper.training.allowance import Allowance

log = logging.getLogger("trouper.service.jobs.runner")

_BEAT_SECONDS = 0.5
_TRIES_TO_STORE = 6


class _Link:
    def __init__(self, channel: socket.socket, lease_seconds: float, allowance: Allowance) -> None:
        self._channel, self._lease_seconds, self.allowance = channel, lease_seconds, allowance
        self._messages: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self.progress: Progress | None = None
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()
        threading.Thread(target=self._end_with_the_lease, daemon=True).start()

    def send(self, **message: Any) -> None:
        self._messages.put(message)

    def end(self, outcome: Outcome, reason: str, commit: Commit | None) -> None:
        self.send(outcome=outcome, reason=reason, commit=commit and commit.model_dump())
        self._sender.join()

    def _send_all(self) -> None:
        message, due, sent = dict[str, Any](), 0.0, None
        with suppress(OSError):
            while "outcome" not in message:
                try:
                    message = self._messages.get(timeout=_BEAT_SECONDS)
                except Empty:
                    message = {}
                if self.progress and (time.monotonic() >= due or "outcome" in message):
                    message["progress"], due = vars(self.progress), time.monotonic() + _BEAT_SECONDS
                if (footprint := self.allowance.footprint) and footprint != sent:
                    message["footprint"], sent = vars(footprint), footprint
                self._channel.sendall(json.dumps(message).encode() + b"\n")

    def _end_with_the_lease(self) -> None:
        """Its successor may be waiting for its CPUs."""
        with suppress(OSError), selectors.DefaultSelector() as selector:  # `select` fails on descriptors above 1,023.
            selector.register(self._channel, selectors.EVENT_READ)
            unread = b""
            while selector.select(self._lease_seconds) and (received := self._channel.recv(4096)):
                *lines, unread = (unread + received).split(b"\n")
                if lines:
                    self.allowance.cpus = json.loads(lines[-1])
        os._exit(1)


class _Reporter(Observer):
    def __init__(self, link: _Link, publisher: Publisher) -> None:
        self._link, self._publisher, self.begun = link, publisher, False

    def begin(self, env_steps: int) -> None:
        self.begun = True
        self._publisher.publish()

    def restarted(self, count: int) -> None:
        self._link.send(restarts=count)

    def row(self, row: Row) -> None:
        self._link.send(row=row)

    def progress(self, progress: Progress) -> None:
        self._link.progress = progress

    def saved(self) -> None:
        self._publisher.publish()


@contextmanager
def _on_the_cluster(task: Assignment, zipped: Path | None, reporter: _Reporter) -> Iterator[None]:
    """A job that began on a smaller cluster than it was given might be refused, or go without its GPU."""
    from trouper.runtime.launch import existing_runtime

    with existing_runtime(task.ray, zipped) as cluster:

        def require_every_node() -> None:
            if cluster.gpus() < task.pool_gpus or sum(cluster.memories()) < task.pool_memory:
                raise NoCluster("a node left the cluster as the job was starting")

        require_every_node()
        try:
            yield
        except (JobError, RunError) as error:
            if not (reporter.begun or isinstance(error, ClusterLost)):
                require_every_node()
            raise


def _train(
    task: Assignment, work: Path, archive: Archive, run: RunFolder, reporter: _Reporter, allowance: Allowance
) -> None:
    from trouper.api.training import Launch, resume_folder, train_draft

    code, zipped = (work / "code", work / "code.zip") if task.has_code else (None, None)
    if code and zipped:
        zipped.write_bytes(b"".join(archive.pieces(code_key(task.job_id))))
        bundles.unpack(zipped.read_bytes(), code)
    job = (draft := opened(task.text, code, task.permissions)).job()
    restore(task.commit, archive, run)
    parent = RunFolder(work / "parent") if task.parent else None
    if task.parent and parent:
        restore(task.parent, archive, parent)
    launch = Launch(
        observer=reporter, name=task.name or task.job_id, most_cpus=task.most_cpus, allowance=allowance, parent=parent
    )
    with ExitStack() as exits:
        if task.ray and job.resources.actors != 0:
            exits.enter_context(_on_the_cluster(task, zipped, reporter))
        if task.commit.files:
            # The actors were resolved for the runner before.
            resume_folder(run, {"resources.actors": job.resources.actors}, launch, draft.folder)
        else:
            train_draft(draft, run.path, launch)


def _attempt(task: Assignment, work: Path, link: _Link) -> tuple[Outcome, str, Commit | None]:
    archive, run = Archive.at(task.archive), RunFolder(work / "run")
    prefix = attempt_key(task.job_id, task.token)
    publisher = Publisher(run, work, archive, prefix, lambda commit: link.send(commit=commit.model_dump()))
    reporter, reason = _Reporter(link, publisher), ""
    outcome: Outcome = "succeeded"
    try:
        try:
            _train(task, work, archive, run, reporter, link.allowance)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except (SystemExit, KeyboardInterrupt):
        outcome = "succeeded" if reporter.begun and run.summary().get("status") == "succeeded" else "stopped"
    except NoCluster as error:
        outcome, reason = "postponed", str(error)
    except (ClusterLost, Outage) as error:
        outcome, reason = "lost", str(error)
    except (JobError, RunError, Missing) as error:
        outcome, reason = "failed", str(error)
    if reason:
        print(f"error: {reason}", file=sys.stderr)
    if not (reporter.begun or outcome == "succeeded"):  # Its folder may be half restored.
        return outcome, reason, None
    for attempt in range(_TRIES_TO_STORE):
        try:
            return outcome, reason, publisher.finish()
        except (Outage, OSError) as error:
            log.warning(problem := f"the run folder was not stored: {error}")
            if outcome == "failed" and shutil.disk_usage(work).free < 2**20:  # Its end is what lets users make room.
                break
            time.sleep(2**attempt)
    return ("failed", reason, None) if outcome == "failed" else ("lost", problem, None)


def main() -> None:
    descriptor, file = sys.argv[1:]
    task = Assignment.model_validate_json(Path(file).read_bytes())
    (channel := socket.socket(fileno=int(descriptor))).set_inheritable(False)
    link = _Link(channel, task.lease_seconds, Allowance(task.allowed_cpus))
    show_warnings()
    link.end(*_attempt(task, Path(file).parent, link))
    sys.stdout.flush()
    os._exit(0)  # without waiting for an env's threads


if __name__ == "__main__":
    main()
