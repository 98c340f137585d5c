"""Which job has what, as a scheduling pass changes it. A change can be undone."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from trouper.service.jobs.grants import Grant
from trouper.service.jobs.record import Record
from trouper.service.scheduling.stock import Stock, gpu_loads, gpus_with_room, has_room


@dataclass
class Amount:
    cpus: int = 0
    gpus: float = 0
    memory: int = 0

    def add(self, grant: Grant, sign: int = 1) -> None:
        self.cpus += sign * grant.cpus
        self.memory += sign * grant.memory
        if grant.gpus:
            self.gpus = round(self.gpus + sign * len(grant.gpus) * grant.gpu_share, 6)


class Allocations:
    """A job that is stopping holds nothing here, but its GPUs and memory can't be used until it has ended."""

    def __init__(self, stock: Stock, running: Iterable[Record]) -> None:
        self.stock, self.total, self.by_owner = stock, Amount(), defaultdict[str, Amount](Amount)
        self.grants: dict[str, Grant] = {}  # in this pool
        self._loads, self._undo = [0.0] * stock.gpus, list[tuple[Record, Grant | None]]()
        self._in_use: dict[str, Grant] = {}  # as the pass began, with those that are stopping
        for job in running:
            assert job.lease
            if job.lease.grant.pool == stock.name:
                self._in_use[job.id] = job.lease.grant
                self._set(job, None if job.stopping_as else job.lease.grant)
            elif not job.stopping_as:
                self.by_owner[job.owner].add(job.lease.grant)

    @property
    def free_cpus(self) -> int:
        """It is negative if nodes have left, or if a job could not shrink."""
        return self.stock.cpus - self.total.cpus

    @property
    def free_memory(self) -> int:
        return max(0, self.stock.memory - self.total.memory)

    def free_gpus(self, share: float) -> list[int]:
        return gpus_with_room(self._loads, share)

    def cpus_of(self, job: Record) -> int:
        return grant.cpus if (grant := self.grants.get(job.id)) else 0

    def share(self, amount: Amount) -> float:
        """Its largest share of any of the pool's resources."""
        stock = self.stock
        return max(amount.cpus / stock.cpus, amount.gpus / max(1, stock.gpus), amount.memory / max(1, stock.memory))

    def overbooks_devices(self, grant: Grant) -> bool:
        """Whether any of the GPUs or the memory of this grant, which has been made, is given out twice."""
        has_gpus = all(has_room(self._loads[gpu], 0) for gpu in grant.gpus if gpu < len(self._loads))
        return not has_gpus or bool(grant.memory and self.total.memory > self.stock.memory)

    def awaited_by(self, grant: Grant) -> list[str]:
        """The jobs that are stopping, and still use GPUs or memory that this grant, which has been made, needs."""
        if not (grant.gpus or grant.memory):
            return []
        leaving = {job_id: old for job_id, old in self._in_use.items() if job_id not in self.grants}
        loads = gpu_loads(self.stock.gpus, leaving.values())
        taken = {gpu for gpu in grant.gpus if not has_room(self._loads[gpu], loads[gpu])}
        is_short = grant.memory and self.total.memory + sum(old.memory for old in leaving.values()) > self.stock.memory
        return [job_id for job_id, old in leaving.items() if taken.intersection(old.gpus) or (is_short and old.memory)]

    def set(self, job: Record, grant: Grant | None) -> None:
        self._undo.append((job, self.grants.get(job.id)))
        self._set(job, grant)

    def resize(self, job: Record, cpus: int) -> None:
        self.set(job, self.grants[job.id].but(cpus=cpus))

    def mark(self) -> int:
        return len(self._undo)

    def undo(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._set(*self._undo.pop())

    def _set(self, job: Record, grant: Grant | None) -> None:
        for sign, own in ((-1, self.grants.pop(job.id, None)), (1, grant)):
            if own:
                self.total.add(own, sign)
                self.by_owner[job.owner].add(own, sign)
                for gpu in own.gpus:
                    if gpu < len(self._loads):  # Its node may have left.
                        self._loads[gpu] += sign * own.gpu_share
        if grant:
            self.grants[job.id] = grant
