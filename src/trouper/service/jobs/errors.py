"""What can go wrong with a request about a job."""

from trouper.errors import JobError


class NoSuchJob(JobError):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"there is no job {job_id!r:.60}; `trouper jobs list` shows the ids")


class NoSuchFile(JobError):
    """In a job's run folder."""


class BadField(JobError):
    """Of a request, outside its job."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


class WrongState(JobError):
    """The job's state doesn't allow it."""


class NotAllowed(JobError):
    """The job names code or a path that the operator hasn't allowed."""


class RequestReused(JobError):
    """Its request id belongs to another job."""


class Full(JobError):
    """A limit of the server has been reached, for now."""


class PastTheEnd(JobError):
    """A sequence number that the job hasn't got to."""


class Outage(Exception):
    """The store or the run folders' storage can't be reached, though it may be later."""


class NoRoom(Outage):
    """The store is full. It still takes the writes that end and delete jobs."""


class Missing(Exception):
    """A stored file is gone or damaged."""


class Superseded(Exception):
    """Newer files have replaced those that were being read."""


class Fenced(Exception):
    """An attempt no longer holds its job's lease, so it may change nothing."""
