"""The calls of JobService."""

import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from grpc import ServicerContext

from trouper.errors import JobError
from trouper.service import messages
from trouper.service.following import Follower
from trouper.service.jobs.admission import Admission, Submission
from trouper.service.jobs.downloads import pieces
from trouper.service.jobs.errors import Full, Outage, PastTheEnd
from trouper.service.jobs.record import Record, State
from trouper.service.jobs.server_context import ServerContext
from trouper.spec.draft import Draft
from trouper.v1 import job_service_pb2 as pb
from trouper.v1.job_service_pb2_grpc import JobServiceServicer

MOST_WATCHERS, MOST_DOWNLOADS, MOST_SUBMISSIONS = 500, 100, 100  # at once. Each holds a thread.
_PAGE, _LARGEST_PAGE = 50, 500


class _Places:
    """Keeps slow calls from taking the threads that quick ones need."""

    def __init__(self, count: int, what: str) -> None:
        self._free, self._refusal = threading.Semaphore(count), f"the server has its limit of {count} {what}"

    @contextmanager
    def taken(self) -> Iterator[None]:
        if not self._free.acquire(blocking=False):
            raise Full(f"{self._refusal}; try again later")
        try:
            yield
        finally:
            self._free.release()


class JobService(JobServiceServicer):
    def __init__(self, server_context: ServerContext, admission: Admission, queued: threading.Event) -> None:
        """It sets `queued` whenever the queue may have changed."""
        self._server_context, self._store, self._admission, self._queued = (
            server_context,
            server_context.store,
            admission,
            queued,
        )
        self._watchers = _Places(MOST_WATCHERS, "streams that follow jobs")
        self._downloads = _Places(MOST_DOWNLOADS, "downloads at once")
        self._submissions = _Places(MOST_SUBMISSIONS, "submissions at once")
        self.follower = Follower(server_context.store)

    def SubmitJob(self, request: pb.SubmitJobRequest, context: ServicerContext) -> pb.SubmitJobResponse:
        submission = Submission(request.job, request.request_id, request.name, request.priority, request.code)
        with self._submissions.taken():
            if request.validate_only:
                findings = self._admission.validate(submission, context.is_active)
                return pb.SubmitJobResponse(resolved_job=findings.resolved, warnings=findings.warnings)
            job, created, warnings = self._admission.submit(submission, context.is_active)
        return pb.SubmitJobResponse(job=self._changed(job), created=created, warnings=warnings)

    def GetJob(self, request: pb.GetJobRequest, context: ServicerContext) -> pb.GetJobResponse:
        text = _without_secrets(self._store.text(request.id))
        return pb.GetJobResponse(job=self._message(self._store.get(request.id)), job_text=text)

    def ListJobs(self, request: pb.ListJobsRequest, context: ServicerContext) -> pb.ListJobsResponse:
        if request.page_size < 0:
            raise JobError(f"page_size can't be negative; 0 means {_PAGE}")
        states = sorted({messages.state_of(number) for number in request.states})
        filters = f"{zlib.crc32(' '.join([*states, request.name]).encode()):08x}"
        number, _, of_filters = request.page_token.partition("-")
        if request.page_token and not (number.isdecimal() and len(number) < 16 and of_filters == filters):
            raise JobError("page_token must be the next_page_token of a call with the same filters")
        size = min(request.page_size or _PAGE, _LARGEST_PAGE)
        jobs, before = self._store.page(states, request.name, int(number) if number else None, size)
        return pb.ListJobsResponse(jobs=map(self._message, jobs), next_page_token=f"{before}-{filters}" * bool(before))

    def WatchJob(self, request: pb.WatchJobRequest, context: ServicerContext) -> Iterator[pb.WatchJobResponse]:
        after, shown = request.after_sequence, None
        with self._watchers.taken():
            for job in self.follower.states(request.id, context.is_active):
                _require_sequence(request.after_sequence, job.events)
                # The change that ends a job is its last message.
                for until in (job.events - job.state.ended, job.events):
                    yield from self.follower.events(job.id, after, until)
                    after = max(after, until)
                    if job.progress and job.progress != shown:
                        yield messages.progress(shown := job.progress, after, time.time())

    def ReadJobLogs(self, request: pb.ReadJobLogsRequest, context: ServicerContext) -> Iterator[pb.ReadJobLogsResponse]:
        after = request.after_sequence
        with (self._watchers if request.follow else self._downloads).taken():
            for job in self.follower.states(request.id, context.is_active):
                _require_sequence(request.after_sequence, job.lines)
                while after < job.lines and (lines := self._store.lines(job.id, after)):
                    yield from map(messages.line, lines)
                    after = lines[-1].sequence
                if not request.follow:
                    return

    def CancelJob(self, request: pb.CancelJobRequest, context: ServicerContext) -> pb.CancelJobResponse:
        return pb.CancelJobResponse(job=self._changed(self._store.change(request.id, Record.cancelled)))

    def PauseJob(self, request: pb.PauseJobRequest, context: ServicerContext) -> pb.PauseJobResponse:
        return pb.PauseJobResponse(job=self._changed(self._store.change(request.id, Record.paused)))

    def ResumeJob(self, request: pb.ResumeJobRequest, context: ServicerContext) -> pb.ResumeJobResponse:
        if self._store.get(request.id).state in (State.PAUSED, State.FAILED):
            self._store.require_room(self._server_context.limits.queued)
        return pb.ResumeJobResponse(job=self._changed(self._store.change(request.id, Record.resumed)))

    def DeleteJob(self, request: pb.DeleteJobRequest, context: ServicerContext) -> pb.DeleteJobResponse:
        self._store.delete(request.id)
        with suppress(Outage):  # The scheduler will try again.
            self._store.empty_trash(self._server_context.archive.remove_job)
        return pb.DeleteJobResponse()

    def DownloadJob(self, request: pb.DownloadJobRequest, context: ServicerContext) -> Iterator[pb.DownloadJobResponse]:
        with self._downloads.taken():
            for path, file, offset, data in pieces(
                self._store, self._server_context.archive, request.id, request.paths
            ):
                yield pb.DownloadJobResponse(path=path, sha256=file.sha256, offset=offset, data=data)

    def _message(self, job: Record) -> pb.Job:
        return messages.job(job, self._server_context.archive.url)

    def _changed(self, job: Record) -> pb.Job:
        self._queued.set()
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
