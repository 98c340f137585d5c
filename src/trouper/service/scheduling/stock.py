"""The CPUs, GPUs and memory of a pool."""

from collections.abc import Iterable
from dataclasses import dataclass

from trouper.service.jobs.grants import Demand, Grant
from trouper.units import format_bytes, format_count


@dataclass(frozen=True)
class Stock:
    name: str
    cpus: int = 0
    gpus: int = 0
    memory: int = 0
    nodes: int = 0  # with CPUs
    problem: str = ""  # why it can't be counted

    def lack(self, demand: Demand) -> str:
        """Why a job couldn't start even if nothing else ran."""
        if self.problem or not self.cpus:
            return self.problem or f"{self.name} has no CPUs; add a node"
        if demand.least_gpus > self.gpus:
            return f"it needs {format_count(demand.least_gpus, 'GPU')}, and {self.name} has {self.gpus}"
        if demand.memory > self.memory:
            return f"it needs {format_bytes(demand.memory)} of memory, and {self.name} has {format_bytes(self.memory)}"
        return ""


def gpu_loads(count: int, grants: Iterable[Grant]) -> list[float]:
    loads = [0.0] * count
    for grant in grants:
        for gpu in grant.gpus:
            if gpu < count:  # Its node may have left.
                loads[gpu] += grant.gpu_share
    return loads


def has_room(load: float, share: float) -> bool:
    return round(load + share, 6) <= 1


def gpus_with_room(loads: list[float], share: float) -> list[int]:
    """Gives the fullest first, so that small jobs leave whole GPUs for large ones."""
    return sorted((gpu for gpu, load in enumerate(loads) if has_room(load, share)), key=lambda gpu: -loads[gpu])
