"""A user, with a role and a quota."""

from enum import StrEnum

from trouper.service.jobs.data import Data
from trouper.service.jobs.errors import NotAllowed
from trouper.service.jobs.grants import Demand
from trouper.service.jobs.record import ADMIN, Record
from trouper.service.scheduling.stock import Stock
from trouper.units import format_bytes, format_count, format_seconds

RAISE_IT = "an admin can raise it with `trouper users update`"


class Role(StrEnum):
    """Each may do all that the one before may."""

    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"


class Quota(Data):
    """None is no limit."""

    cpus: int | None = None  # of the user's running jobs together, like the next
    gpus: float | None = None
    queued: int | None = None  # None is the server's --max-queued
    priority: int | None = None
    storage_bytes: int | None = None
    job_seconds: float | None = None  # for which one job may run, over all of its attempts

    def most_queued(self, default: int) -> int:
        return default if self.queued is None else self.queued

    def excess_of(self, demand: Demand, stock: Stock) -> str:
        """Why a job couldn't start even if its owner ran nothing else."""
        if self.cpus is not None and min(demand.least_cpus, stock.cpus or demand.least_cpus) > self.cpus:
            return (
                f"it needs {format_count(demand.least_cpus, 'CPU')}, and its owner's quota is {self.cpus}; {RAISE_IT}"
            )
        if self.gpus is not None and (gpus := demand.gpus_in(stock.gpus) * demand.gpu_share) > self.gpus:
            advice = f"set resources.device=cpu, or {RAISE_IT}"
            return f"it needs {format_count(gpus, 'GPU')}, and its owner's quota is {self.gpus:g}; {advice}"
        return ""

    def storage_problem(self, stored_bytes: int) -> str:
        if self.storage_bytes is None or stored_bytes < self.storage_bytes:
            return ""
        stored, allowed = format_bytes(stored_bytes), format_bytes(self.storage_bytes)
        return (
            f"its owner's jobs store {stored}, and the quota is {allowed}; "
            f"make room with `trouper jobs delete`, or {RAISE_IT}"
        )

    def time_problem(self, job: Record, now: float) -> str:
        if self.job_seconds is None or job.seconds_run(now) < self.job_seconds:
            return ""
        return f"it has run for the {format_seconds(self.job_seconds)} that its owner's quota allows a job; {RAISE_IT}"


class User(Data):
    name: str
    role: Role = Role.MEMBER
    quota: Quota = Quota()
    token_sha256: str = ""  # A user who has been removed has none, and keeps the quota for any jobs that are left.
    created: float = 0
    number: int = 0  # in the list of users

    @property
    def is_removed(self) -> bool:
        return not self.token_sha256 and self.name != ADMIN

    def require_role(self, least: Role, method: str) -> None:
        roles = list(Role)
        if roles.index(self.role) < roles.index(least):
            raise NotAllowed(
                f"{method} needs the role {least}, and {self.name} has the role {self.role}; an admin can change that "
                "with `trouper users update`"
            )

    def require_owner(self, job: Record) -> None:
        if self.role != Role.ADMIN and job.owner != self.name:
            raise NotAllowed(f"job {job.id} belongs to {job.owner}, and only its owner or an admin may change it")


BUILT_IN_ADMIN = User(name=ADMIN, role=Role.ADMIN)
"""Whoever has the server's own token, or anyone if it has none."""
