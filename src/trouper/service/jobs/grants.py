"""What a job would use, and what it holds while it runs."""

from trouper.service.jobs.data import Data
from trouper.training.allowance import Footprint


class Demand(Data):
    """What a job would use. It makes do with `least_gpus`, and with `least_cpus` or all of a smaller pool."""

    cpus: int = 1
    spare_cpus: int = 0  # that it can do without, by having fewer actors
    gpus: int = 0
    least_gpus: int = 0
    gpu_share: float = 1.0  # of each
    memory: int = 0  # bytes
    replay_shards: int = 1  # between which the memory is split

    @property
    def least_cpus(self) -> int:
        return self.cpus - self.spare_cpus

    def gpus_in(self, pool_gpus: int) -> int:
        """How many it takes of a pool that has so many. No quota lowers that, since its result follows its device."""
        return max(self.least_gpus, min(self.gpus, pool_gpus))


class Grant(Data):
    """What is set aside for a running job."""

    pool: str  # the cluster, or the machine, that it comes from
    cpus: int
    gpus: tuple[int, ...] = ()  # which of the pool's
    gpu_share: float = 1.0  # of each
    memory: int = 0
    is_whole_pool: bool = False  # Its workers may then outnumber its CPUs, since they take turns.
    passed: tuple[str, ...] = ()  # the waiting jobs that it started ahead of, and gives way to

    @property
    def allowed_cpus(self) -> int | None:
        """For its runner. None is as many as it can use."""
        return None if self.is_whole_pool else self.cpus


class Lease(Data):
    token: int  # the attempt's number, which only rises
    server: str
    until: float
    grant: Grant
    node: str = ""
    pid: int = 0
    started: float = 0
    resized: float = 0  # when the grant was last set
    shrink_by: float | None = None  # when the job is suspended, unless it has come within its grant
    footprint: Footprint | None = None
