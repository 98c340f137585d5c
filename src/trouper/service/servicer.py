"""The calls of JobService."""

import logging
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from trouper.errors import JobError, ServerFull
from trouper.service import messages
from trouper.service.following import Follower
from trouper.service.jobs.admission import Admission, Submission
from trouper.service.jobs.downloads import pieces
from trouper.service.jobs.errors import Outage, PastTheEnd, WrongState
from trouper.service.jobs.record import Record, State
from trouper.service.jobs.server_context import ServerContext
from trouper.service.jobs.store import Rule, submission_of
from trouper.service.users.access import Call
from trouper.service.users.servicer import UserCalls
from trouper.spec.draft import Draft
from trouper.v1 import job_service_pb2 as pb

log = logging.getLogger(__name__)

MOST_WATCHERS, MOST_DOWNLOADS, MOST_SUBMISSIONS = 500, 100, 100  # at once. Each holds a thread.
_PAGE, _LARGEST_PAGE = 50, 500


class _Places:
    """Keeps slow calls from taking the threads that quick ones need."""

    def __init__(self, count: int, what: str) -> None:
        self._free, self._refusal = threading.Semaphore(count), f"the server has its limit of {count} {what}"

    @contextmanager
    def taken(self) -> Iterator[None]:
        if not self._free.acquire(blocking=False):
            raise ServerFull(f"{self._refusal}; try again later")
        try:
            yield
        finally:
            self._free.release()


class JobService(UserCalls):
    def __init__(
        self, server_context: ServerContext, admission: Admission, needs_tokens: bool, changed: threading.Event
    ) -> None:
        """It sets `changed` whenever the queue or a quota may have."""
        super().__init__(server_context.store, needs_tokens, changed)
        self._server_context, self._admission = server_context, admission
        self._watchers = _Places(MOST_WATCHERS, "streams that follow jobs")
        self._downloads = _Places(MOST_DOWNLOADS, "downloads at once")
        self._submissions = _Places(MOST_SUBMISSIONS, "submissions at once")
        self.follower = Follower(server_context.store)

    def SubmitJob(self, request: pb.SubmitJobRequest, call: Call) -> pb.SubmitJobResponse:
        submission = Submission(
            call.user, request.job, request.request_id, request.name, request.priority, request.code
        )
        with self._submissions.taken():
            if request.validate_only:
                findings = self._admission.validate(submission, call.is_active)
                return pb.SubmitJobResponse(resolved_job=findings.resolved, warnings=findings.warnings)
            job, created, warnings = self._admission.submit(submission, call.is_active)
        if created:
            log.info(str(submission_of(job)))
        return pb.SubmitJobResponse(job=self._changed(job), created=created, warnings=warnings)

    def GetJob(self, request: pb.GetJobRequest, call: Call) -> pb.GetJobResponse:
        text = _without_secrets(self._store.text(request.id))
        job, history = self._store.get(request.id), map(messages.note, self._store.history(request.id))
        return pb.GetJobResponse(job=self._message(job), job_text=text, history=history)

    def ListJobs(self, request: pb.ListJobsRequest, call: Call) -> pb.ListJobsResponse:
        if request.page_size < 0:
            raise JobError(f"page_size can't be negative; 0 means {_PAGE}")
        states = sorted({messages.state_of(number) for number in request.states})
        filters = f"{zlib.crc32(' '.join([*states, request.name, request.owner]).encode()):08x}"
        number, _, of_filters = request.page_token.partition("-")
        if request.page_token and not (number.isdecimal() and len(number) < 16 and of_filters == filters):
            raise JobError("page_token must be the next_page_token of a call with the same filters")
        size = min(request.page_size or _PAGE, _LARGEST_PAGE)
        jobs, before = self._store.page(states, request.name, int(number) if number else None, size, request.owner)
        return pb.ListJobsResponse(jobs=map(self._message, jobs), next_page_token=f"{before}-{filters}" * bool(before))

    def WatchJob(self, request: pb.WatchJobRequest, call: Call) -> Iterator[pb.WatchJobResponse]:
        after, shown = request.after_sequence, None
        with self._watchers.taken():
            for job in self.follower.states(request.id, call.is_active):
                _require_sequence(request.after_sequence, job.events)
                # The change that ends a job is its last message.
                for until in (job.events - job.state.ended, job.events):
                    yield from self.follower.events(job.id, after, until)
                    after = max(after, until)
                    if job.progress and job.progress != shown:
                        yield messages.progress(shown := job.progress, after, time.time())

    def ReadJobLogs(self, request: pb.ReadJobLogsRequest, call: Call) -> Iterator[pb.ReadJobLogsResponse]:
        after = request.after_sequence
        with (self._watchers if request.follow else self._downloads).taken():
            for job in self.follower.states(request.id, call.is_active):
                _require_sequence(request.after_sequence, job.lines)
                while after < job.lines and (lines := self._store.lines(job.id, after)):
                    yield from map(messages.line, lines)
                    after = lines[-1].sequence
                if not request.follow:
                    return

    def CancelJob(self, request: pb.CancelJobRequest, call: Call) -> pb.CancelJobResponse:
        return pb.CancelJobResponse(job=self._change(request.id, Record.cancelled, call, "cancelled job"))

    def PauseJob(self, request: pb.PauseJobRequest, call: Call) -> pb.PauseJobResponse:
        return pb.PauseJobResponse(job=self._change(request.id, Record.paused, call, "paused job"))

    def ResumeJob(self, request: pb.ResumeJobRequest, call: Call) -> pb.ResumeJobResponse:
        def rule(job: Record, now: float) -> Record:
            if job.state in (State.PAUSED, State.FAILED):
                quota = self._store.users.quotas([job.owner])[job.owner]
                self._store.require_room(job.owner, quota.most_queued(self._server_context.limits.queued))
                if problem := quota.time_problem(job, now):
                    raise WrongState(f"job {job.id} can't go on: {problem}")
            return job.resumed(now)

        return pb.ResumeJobResponse(job=self._change(request.id, rule, call, "resumed job"))

    def DeleteJob(self, request: pb.DeleteJobRequest, call: Call) -> pb.DeleteJobResponse:
        call.user.require_owner(self._store.get(request.id))
        if child := self._store.awaited_parents().get(request.id):
            raise WrongState(f"job {child} is to continue from job {request.id}; wait until it has begun, or cancel it")
        self._store.delete(request.id, change := call.change("deleted job", request.id))
        log.info(str(change))
        self._wake.set()
        with suppress(Outage):  # The server will try again.
            self._store.empty_trash(self._server_context.archive.remove_job)
        return pb.DeleteJobResponse()

    def DownloadJob(self, request: pb.DownloadJobRequest, call: Call) -> Iterator[pb.DownloadJobResponse]:
        with self._downloads.taken():
            for path, file, offset, data in pieces(
                self._store, self._server_context.archive, request.id, request.paths
            ):
                yield pb.DownloadJobResponse(path=path, sha256=file.sha256, offset=offset, data=data)

    def _message(self, job: Record) -> pb.Job:
        return messages.job(job, self._server_context.archive.url)

    def _change(self, job_id: str, rule: Rule, call: Call, action: str) -> pb.Job:
        call.user.require_owner(before := self._store.get(job_id))
        job = self._store.change(job_id, rule, change := call.change(action, job_id))
        if job.notes != before.notes:
            log.info(str(change))
        return self._changed(job)

    def _changed(self, job: Record) -> pb.Job:
        self._wake.set()
        return self._message(job)


@lru_cache(maxsize=64)
def _without_secrets(text: str) -> str:
    """The text as it was submitted, unless it holds a credential."""
    with suppress(JobError):
        draft = Draft.from_text(text.removeprefix("\ufeff"), "job")
        if (shown := draft.without_secrets().text()) != draft.text():
            return shown
    return text


def _require_sequence(after: int, last: int) -> None:
    if not 0 <= after <= last:
        raise PastTheEnd(f"after_sequence must be from 0 to {last}, which is as far as this job has got")
