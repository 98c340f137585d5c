"""What can go wrong with a request about a job."""

from trouper.errors import JobError


class NoSuchJob(JobError):
    def __init__(self, job_id: str) -> None:
        super().__init__(f"there is no job {job_id!r:.60}; `trouper jobs list` shows the ids")


class NoSuchUser(JobError):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no user {name!r:.80}; `trouper users list` shows the names")


class UserExists(JobError):
    """The name of a new user is taken."""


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
    """The caller's role or quota doesn't allow it, or the job names code or a path that the operator hasn't."""


class RequestReused(JobError):
    """Its request id belongs to another job."""


class PastTheEnd(JobError):
    """A sequence number that the job hasn't got to."""


class BadToken(Exception):
    """The call's token is missing, wrong or revoked."""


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
