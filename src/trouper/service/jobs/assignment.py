"""What a server tells a runner as it starts it."""

from typing import Literal

from trouper.service.jobs.data import Data
from trouper.service.jobs.outputs import Commit
from trouper.service.jobs.permissions import Permissions

Outcome = Literal["succeeded", "failed", "stopped", "lost", "postponed"]
"""A job that was lost uses up a retry. One that is postponed found its cluster gone or smaller, and uses up none."""


class Assignment(Data):
    job_id: str
    token: int
    name: str
    text: str
    has_code: bool
    commit: Commit  # to go on from
    parent: Commit | None  # of the job that it continues from, until it has a commit of its own
    archive: str
    ray: str | None
    permissions: Permissions
    most_cpus: int
    allowed_cpus: int | None  # at first. None is as many as it can use.
    pool_gpus: int  # as counted when the job was found to fit, like the next
    pool_memory: int
    lease_seconds: float
