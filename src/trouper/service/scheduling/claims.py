"""What one job asks for in a scheduling pass, against its two limits: the pool, and its owner's quota."""

import sys
from typing import NamedTuple

from trouper.service.jobs.grants import Grant
from trouper.service.jobs.record import Record
from trouper.service.scheduling.allocations import Allocations, Amount
from trouper.service.users.user import Quota
from trouper.units import format_bytes, format_count


def priority_of(job: Record, quota: Quota) -> int:
    """A quota that has been lowered holds for the jobs that were submitted before."""
    return job.priority if quota.priority is None else min(job.priority, quota.priority)


class Room(NamedTuple):
    """What a limit leaves for a job."""

    cpus: int  # with those that it has
    has_devices: bool  # whether its GPUs and memory fit

    def fits(self, cpus: int) -> bool:
        return self.has_devices and self.cpus >= cpus


class Claim:
    """A queued job asks to start, and a running one to grow. One that would use more than there is asks for all."""

    def __init__(self, job: Record, quota: Quota, allocations: Allocations, reserved: int = 0) -> None:
        """It may not have the `reserved` ones of the CPUs that are free."""
        self._reserved = min(reserved, max(0, allocations.free_cpus))
        self.job, self.priority, self._quota, self._allocations = job, priority_of(job, quota), quota, allocations
        stock, demand, (least, most) = allocations.stock, job.demand, job.cpu_range
        self.least = min(least, stock.cpus)
        self.most = min(most, stock.cpus, sys.maxsize if quota.cpus is None else quota.cpus)
        self.gpus = 0 if job.lease else demand.gpus_in(stock.gpus)
        self.memory = 0 if job.lease else demand.memory
        self._owned = allocations.by_owner[job.owner]

    def in_pool(self) -> Room:
        allocations = self._allocations
        has_gpus = not self.gpus or self.gpus <= len(allocations.free_gpus(self.job.demand.gpu_share))
        return Room(
            allocations.free_cpus - self._reserved + allocations.cpus_of(self.job),
            has_gpus and self.memory <= allocations.free_memory,
        )

    def in_quota(self) -> Room:
        quota, owned = self._quota, self._owned
        cpus = sys.maxsize if quota.cpus is None else quota.cpus - owned.cpus + self._allocations.cpus_of(self.job)
        gpus = round(owned.gpus + self.gpus * self.job.demand.gpu_share, 6)
        return Room(cpus, not self.gpus or quota.gpus is None or gpus <= quota.gpus)

    def cpus_available(self) -> int:
        return min(self.most, self.in_pool().cpus, self.in_quota().cpus)

    def can_start(self) -> bool:
        return self.in_pool().fits(self.least) and self.in_quota().fits(self.least)

    def exceeds_gpu_quota(self) -> bool:
        return self._quota.gpus is not None and self._owned.gpus > self._quota.gpus

    def owners_share_once_started(self) -> float:
        owned, gpus = self._owned, self.gpus * self.job.demand.gpu_share
        return self._allocations.share(Amount(owned.cpus + self.least, owned.gpus + gpus, owned.memory + self.memory))

    def grant(self, cpus: int) -> Grant:
        share, allocations = self.job.demand.gpu_share, self._allocations
        gpus = tuple(allocations.free_gpus(share)[: self.gpus]) if self.gpus else ()
        return Grant(pool=allocations.stock.name, cpus=cpus, gpus=gpus, gpu_share=share, memory=self.memory)

    def why_waiting(self) -> str:
        allocations, stock, quota, owned = self._allocations, self._allocations.stock, self._quota, self._owned
        cpus, gpus = format_count(self.least, "CPU"), format_count(self.gpus, "GPU")
        if self.in_quota().cpus < self.least:
            return f"it needs {cpus}, and its owner's jobs have {owned.cpus} of the {quota.cpus} in the quota"
        if not self.in_quota().has_devices:
            return f"it needs {gpus}, and its owner's jobs have {owned.gpus:g} of the {quota.gpus:g} in the quota"
        if self.in_pool().cpus < self.least:
            return f"it needs {cpus}, and {stock.name} has {max(0, allocations.free_cpus)} of {stock.cpus} free"
        if self.gpus > (free := len(allocations.free_gpus(self.job.demand.gpu_share))):
            return f"it needs {gpus}, and {stock.name} has {free} of {stock.gpus} free"
        memory, free_memory = format_bytes(self.memory), format_bytes(allocations.free_memory)
        return f"it needs {memory} of memory, and {stock.name} has {free_memory} free"
