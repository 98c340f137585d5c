"""Checking a submission, and storing it."""

import hashlib
import json
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trouper import bundles
from trouper.errors import JobError, ServerFull
from trouper.service.jobs.archive import code_key
from trouper.service.jobs.errors import BadField, NotAllowed, Outage, RequestReused
from trouper.service.jobs.grants import Demand
from trouper.service.jobs.permissions import parent_job
from trouper.service.jobs.pool import Pool
from trouper.service.jobs.record import MOST_PRIORITY, Record
from trouper.service.jobs.server_context import ServerContext
from trouper.service.jobs.subprocesses import Crashed, NoAnswer, ask
from trouper.service.scheduling.demand import demand_of
from trouper.service.users.user import RAISE_IT, User
from trouper.spec import reach
from trouper.spec.draft import Draft
from trouper.spec.job import Job
from trouper.units import format_bytes

MOST_JOB_BYTES = 256 * 2**10
LONGEST_NAME = 200
_SECONDS_TO_TRY, _SECONDS_TO_VALIDATE = 20, 240
_TRIALS_AT_ONCE, _REMEMBERED_TRIALS, _REMEMBERED_SECONDS = 2, 256, 600


@dataclass(frozen=True)
class Submission:
    user: User
    text: str
    request_id: str = ""
    name: str = ""
    priority: int = 0
    code: bytes = b""

    @property
    def digest(self) -> str:
        return _digest(self.text, self.name, self.priority, self.code)


@dataclass(frozen=True)
class Findings:
    resolved: str = ""
    warnings: list[str] = field(default_factory=list)
    demand: dict[str, float] = field(default_factory=dict)  # the keys of its `Demand` that only a trial settles
    inexact: str = ""  # as in `Record`


class Admission:
    def __init__(self, context: ServerContext, pool: Pool) -> None:
        self._context, self._pool = context, pool
        self._trials, self._validations = (threading.Semaphore(_TRIALS_AT_ONCE) for _ in range(2))
        self._tried: dict[str, tuple[float, Findings]] = {}  # replaced, never changed

    def validate(self, submission: Submission, wanted: Callable[[], bool]) -> Findings:
        """`wanted` says whether the caller still waits."""
        job = self._read(submission)
        if not self._validations.acquire(timeout=_SECONDS_TO_VALIDATE):
            raise ServerFull("the server is busy validating other jobs; try again later")
        try:
            findings = self._try(submission, job, wanted, thorough=True)
            self._demand(submission.user, job, findings)
            return findings
        except NoAnswer:
            raise JobError(
                f"its env took over {_SECONDS_TO_VALIDATE} s to build and step; try `trouper check`"
            ) from None
        finally:
            self._validations.release()

    def submit(self, submission: Submission, wanted: Callable[[], bool]) -> tuple[Record, bool, list[str]]:
        """Gives the job, whether it is new, and any warnings."""
        context, user = self._context, submission.user
        if earlier := context.store.repeat_of(user.name, submission.request_id, submission.digest):
            return earlier, False, []
        context.store.require_writable()
        job = self._read(submission)
        findings = self._try_once(submission, job, wanted)
        record = Record(
            id=f"j{secrets.token_hex(6)}",
            owner=user.name,
            name=submission.name,
            env=job.env.name[:LONGEST_NAME],
            algorithm=job.algorithm.name[:LONGEST_NAME],
            priority=submission.priority,
            request_id=submission.request_id,
            digest=submission.digest,
            has_code=bool(submission.code),
            code_bytes=len(submission.code),
            parent=parent_job(job),
            demand=self._demand(user, job, findings),
            inexact=findings.inexact,
        )
        if submission.code:
            context.archive.write(code_key(record.id), submission.code)
        try:
            stored = context.store.add(record, submission.text, user.quota.most_queued(context.limits.queued))
        except (ServerFull, RequestReused):  # After an outage, it may have been stored, and its code must stay.
            self._discard_code(record)
            raise
        if stored.id != record.id:
            self._discard_code(record)
        return stored, stored.id == record.id, findings.warnings

    def _demand(self, user: User, job: Job, findings: Findings) -> Demand:
        """Refuses a job that could never start."""
        context, demand = self._context, demand_of(job).but(**findings.demand)
        cpus = min(demand.cpus, context.limits.job_cpus)
        spare_cpus = max(0, cpus - demand.least_cpus)
        demand = demand.but(cpus=cpus, spare_cpus=spare_cpus, gpus=min(demand.gpus, context.limits.job_gpus))
        if excess := user.quota.excess_of(demand, self._pool.stock):
            raise NotAllowed(f"the job is too large: {excess}", ("resources",))
        if demand.memory > context.memory.most_bytes and not context.ray:
            raise JobError(
                f"its replay needs {format_bytes(demand.memory)} of memory, and a runner may have "
                f"{format_bytes(context.memory.most_bytes)}; lower replay.capacity, or have --runner-memory raised",
                ("replay", "capacity"),
            )
        return demand

    def _discard_code(self, record: Record) -> None:
        with suppress(Outage):
            self._context.archive.remove([code_key(record.id)] * record.has_code)

    def _read(self, submission: Submission) -> Job:
        """All that can be checked without running anything."""
        for option, text in (("name", submission.name), ("request_id", submission.request_id)):
            if len(text) > LONGEST_NAME or not text.isprintable():
                raise BadField(option, f"may have {LONGEST_NAME} characters, all of them printable")
        if abs(submission.priority) > MOST_PRIORITY:
            raise BadField("priority", f"must be from {-MOST_PRIORITY} to {MOST_PRIORITY}")
        highest = submission.user.quota.priority
        # A request can't tell 0 from no priority given. The scheduler counts that job at its owner's limit.
        if highest is not None and submission.priority != 0 and submission.priority > highest:
            raise NotAllowed(
                f"the quota of {submission.user.name} allows a priority of {highest} at most; give --priority "
                f"{highest}, or {RAISE_IT}"
            )
        (usage,) = self._context.store.usage([submission.user.name]).values()
        if problem := submission.user.quota.storage_problem(usage.stored_bytes):
            raise ServerFull(f"the job can't be taken: {problem}")
        if len(submission.text.encode()) > MOST_JOB_BYTES:
            raise JobError(f"a submitted job may be {MOST_JOB_BYTES // 2**10} KiB at most; keep data in files")
        job = Draft.from_text(submission.text.removeprefix("\ufeff"), "job").job()
        self._context.permissions.require(job, has_code=bool(submission.code))
        if (parent := parent_job(job)) is not None and not self._context.store.get(parent).summary:
            raise JobError(f"continue_from: job {parent} has no checkpoint yet; wait for it", ("continue_from",))
        limits, resources, demand = self._context.limits, job.resources, demand_of(job)
        if resources.actors == "auto":  # which follows the machine, so it asks for one at least
            demand = demand_of(job.model_copy(update={"resources": resources.model_copy(update={"actors": 1})}))
        asked = max(demand.cpus, 0 if resources.actors == "auto" else resources.actors)
        if max(asked, job.replay.shards if job.replay else 0) > limits.job_cpus:
            raise JobError(
                f"on this server, a job may ask for {limits.job_cpus} CPUs for its actors and its learners' threads, "
                "and for as many replay shards; lower them, or have --max-job-cpus raised",
                ("resources",),
            )
        if demand.least_gpus > limits.job_gpus:
            message = (
                f"on this server, a job may ask for {limits.job_gpus} GPUs; lower it, or have --max-job-gpus raised"
            )
            raise JobError(message, ("resources",))
        return job

    def _try_once(self, submission: Submission, job: Job, wanted: Callable[[], bool]) -> Findings:
        """Jobs that differ only in their seed or length share a trial, unless they need files that may have gone."""
        kind = _digest(job.model_dump_json(exclude={"seed", "steps"}, exclude_unset=True), submission.code)
        if findings := self._recall(kind):
            return findings
        if not self._trials.acquire(timeout=_SECONDS_TO_TRY):
            return Findings(warnings=["the server is busy trying other submissions, so this one's env went untried"])
        try:
            try:
                findings = self._recall(kind) or self._try(submission, job, wanted, thorough=False)
            except NoAnswer:
                if not wanted():
                    raise Outage("the call ended before its job was stored") from None
                findings = Findings(warnings=[f"its env took over {_SECONDS_TO_TRY} s to start, so it went untried"])
            if not (any(reach.origins(job)) or job.dataset or self._recall(kind)):
                newest = list(self._tried.items())[1 - _REMEMBERED_TRIALS :]
                self._tried = {**dict(newest), kind: (time.monotonic(), findings)}
            return findings
        finally:
            self._trials.release()

    def _recall(self, kind: str) -> Findings | None:
        when, findings = self._tried.get(kind, (0, None))
        return findings if time.monotonic() - when < _REMEMBERED_SECONDS else None

    def _try(self, submission: Submission, job: Job, wanted: Callable[[], bool], thorough: bool) -> Findings:
        context, stock, seconds = self._context, self._pool.stock, _SECONDS_TO_VALIDATE if thorough else _SECONDS_TO_TRY
        # A cluster may be down, or yet to grow.
        cluster = {"cpus": max(1, stock.cpus), "gpus": max(stock.gpus, demand_of(job).least_gpus)}
        with tempfile.TemporaryDirectory(dir=context.work) as scratch:
            if submission.code:
                bundles.unpack(submission.code, Path(scratch, "code"))
            question = {
                "text": submission.text,
                "code": f"{scratch}/code" if submission.code else None,
                "permissions": context.permissions.model_dump(),
                "cluster": cluster if context.ray else None,
                "thorough": thorough,
            }
            try:
                found = ask(context, "trouper.service.jobs.trial", question, seconds, wanted)
            except Crashed as crash:
                raise JobError(f"the process that tried this job {crash}") from None
        if "error" in found:
            raise (NotAllowed if found["forbidden"] else JobError)(found["error"], tuple(found["key"]))
        warnings = [context.secrets.hidden(warning) for warning in found["warnings"]]
        return Findings(found["resolved"], warnings, found["demand"], context.secrets.hidden(found["inexact"]))


def _digest(*parts: str | int | bytes) -> str:
    plain = [hashlib.sha256(part).hexdigest() if isinstance(part, bytes) else part for part in parts]
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()
