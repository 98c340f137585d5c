"""The server's side of one runner: it keeps the lease while the runner is heard from, and stores what that sends."""

import json
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

from trouper.errors import JobError
from trouper.service.jobs.assignment import Assignment, Outcome
from trouper.service.jobs.errors import Fenced, NoRoom, Outage
from trouper.service.jobs.inbox import Inbox
from trouper.service.jobs.record import Record, State
from trouper.service.jobs.server_context import ServerContext, python
from trouper.service.jobs.store import Rule, StatusUpdate
from trouper.service.jobs.subprocesses import ending, kill_group
from trouper.service.scheduling.stock import Stock
from trouper.spec.draft import Draft
from trouper.telemetry.prometheus import RunningJobs

log = logging.getLogger(__name__)

LONGEST_REASON = 4000
_PAUSE_SECONDS = 0.5
_SECONDS_TO_POSTPONE = 5


class Attempt(threading.Thread):
    def __init__(
        self, context: ServerContext, job: Record, stock: Stock, exported: RunningJobs, on_end: threading.Event
    ) -> None:
        super().__init__(name=f"attempt-{job.id}", daemon=True)
        assert job.lease
        self._context, self._job, self._lease, self._exported, self._on_end = context, job, job.lease, exported, on_end
        self._inbox, self._work = Inbox(context, job), context.work / f"{job.id}-{job.attempts}"
        self._stock, self._renewed = stock, time.monotonic()
        self._stop_by: float | None = None
        self._keys, self._doomed = set[str](), set[str]()  # of the last commit; of the one before it alone
        self._remover = threading.Thread()
        self.leaving = False  # whether the server is
        self.job_id = job.id

    def run(self) -> None:
        try:
            with self._exported.showing(self._job.id, self._inbox.reading):
                outcome, reason = self._run_the_runner()
            self._end(outcome, self._inbox.secrets.hidden(reason)[-LONGEST_REASON:])
        except Fenced:
            log.warning(f"job {self._job.id}: attempt {self._lease.token} lost its lease, and its runner was ended")
        finally:
            shutil.rmtree(self._work, ignore_errors=True)
            self._on_end.set()

    def _run_the_runner(self) -> tuple[Outcome, str]:
        with ExitStack() as exits:
            try:
                ours, theirs = map(exits.enter_context, socket.socketpair())
                process = self._launch(theirs)
            except (Outage, OSError) as error:
                return "lost", f"its runner could not be started: {error}"
            theirs.close()
            watched = exits.enter_context(self._context.memory.watching(process.pid))
            readers = [
                threading.Thread(target=self._inbox.read_messages, args=[ours.makefile("rb")], daemon=True),
                threading.Thread(target=self._inbox.read_output, args=[process.stdout], daemon=True),
            ]
            for reader in readers:
                reader.start()
            try:
                self._tend(process, ours)
                is_overdue = process.poll() is None
            finally:
                kill_group(process)
            for reader in readers:
                reader.join(2)  # A process that the runner left behind may hold its pipe open.
        how = (
            f"did not stop within {self._context.limits.stop_seconds:g} s" if is_overdue else ending(process.returncode)
        )
        if watched.excess:  # which a retry would only repeat
            return self._inbox.outcome or ("failed", f"its runner {watched.excess}")
        return self._inbox.outcome or ("lost", f"its runner {watched.crowding or how}")

    def _launch(self, channel: socket.socket) -> "subprocess.Popen[bytes]":
        context, job, environment = self._context, self._job, self._context.secrets.environment()
        text, commit = context.store.text(job.id), context.store.commit(job.id)
        with suppress(JobError):  # which is for the runner to report
            self._inbox.secrets = Draft.from_text(text, "job").secrets(context.secrets.values)
        parent = None if commit.files else job.parent
        task = Assignment(
            job_id=job.id,
            token=self._lease.token,
            name=job.name,
            text=text,
            has_code=job.has_code,
            commit=commit,
            parent=context.store.commit(parent) if parent else None,
            archive=context.archive.url,
            ray=context.ray,
            permissions=context.permissions,
            most_cpus=min(context.limits.job_cpus, context.limits.cpus or context.limits.job_cpus),
            allowed_cpus=self._lease.grant.allowed_cpus,
            pool_gpus=self._stock.gpus,
            pool_memory=self._stock.memory,
            lease_seconds=context.limits.lease_seconds,
        )
        self._keys = task.commit.keys
        self._work.mkdir()
        (file := self._work / "assignment.json").write_text(task.model_dump_json(), "utf-8")
        if not context.ray:  # Each runner starts a Ray of its own, which must see only the job's GPUs.
            visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
            gpus = [visible[gpu] if visible else str(gpu) for gpu in self._lease.grant.gpus]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return subprocess.Popen(
            python("trouper.service.jobs.runner", str(channel.fileno()), str(file)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[channel.fileno()],
            env=environment | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"},
            start_new_session=True,  # A terminal's Ctrl-C is for the server, which passes it on.
        )

    def _tend(self, process: "subprocess.Popen[bytes]", channel: socket.socket) -> None:
        """Until the runner has ended, or should have."""
        limits = self._context.limits

        def renewal(job: Record, now: float) -> Record:
            lease = job.held(now, self._lease.token)
            lease = lease.but(until=now + limits.lease_seconds, node=socket.gethostname(), pid=process.pid)
            return job.but(lease=lease).measured(now, self._inbox.footprint)

        while process.poll() is None and time.monotonic() < (self._stop_by or float("inf")):
            if (started := time.monotonic()) < self._inbox.heard_until:
                with suppress(Outage):
                    self._job, self._renewed = self._report(renewal), started
                    assert self._job.lease
                    with suppress(OSError):
                        channel.send(
                            f"{json.dumps(self._job.lease.grant.allowed_cpus)}\n".encode(), socket.MSG_DONTWAIT
                        )
            if time.monotonic() - self._renewed > limits.lease_seconds:
                raise Fenced
            if (self._job.stopping_as or self.leaving) and not self._stop_by:
                self._stop_by = time.monotonic() + limits.stop_seconds
                process.terminate()
            time.sleep(_PAUSE_SECONDS)

    def _report(self, rule: Rule) -> Record:
        update = self._inbox.peek()
        try:
            job = self._context.store.report(self._job.id, self._lease.token, update, rule)
        except NoRoom:  # The job keeps its lease and its checkpoints. Its rows and lines wait here.
            update = StatusUpdate(progress=update.progress, commit=update.commit)
            job = self._context.store.report(self._job.id, self._lease.token, update, rule)
        self._inbox.stored(update)
        if update.commit:
            self._inbox.reading.saved()
            self._retire(update.commit.keys)
        return job

    def _retire(self, keys: set[str]) -> None:
        """Files outlive their commit by one more, for the downloads that are under way."""

        def remove(doomed: set[str]) -> None:
            with suppress(Outage):  # The sweep at the end will find them.
                self._context.archive.remove(doomed)

        if not self._remover.is_alive():
            self._remover, self._doomed = threading.Thread(target=remove, args=[self._doomed], daemon=True), set()
            self._remover.start()
        self._keys, self._doomed = keys, self._doomed | (self._keys - keys)

    def _end(self, outcome: Outcome, reason: str) -> None:
        context = self._context

        def rule(job: Record, now: float) -> Record:
            if outcome in ("succeeded", "failed"):
                return job.finished(now, State(outcome.upper()), reason)
            if self._stop_by:
                return job.stopped_unsaved(now, reason) if outcome == "lost" else job.stopped(now)
            if outcome == "postponed":
                return job.stopped(now).waiting(reason).but(not_before=now + _SECONDS_TO_POSTPONE)
            return job.lost(now, reason or "its runner was told to stop", context.limits.retries)

        if outcome == "lost":
            self._inbox.say(f"warning: {reason}")
        while True:
            with suppress(Outage):
                job = self._report(rule)
                break
            if time.monotonic() - self._renewed > context.limits.lease_seconds:
                raise Fenced
            time.sleep(_PAUSE_SECONDS)
        log.info(f"job {job.id} is {job.state}" + f": {job.reason}" * bool(job.reason))
        self._on_end.set()
        with suppress(Outage):
            context.archive.sweep(job.id, self._lease.token, context.store.commit(job.id).keys | self._keys)
