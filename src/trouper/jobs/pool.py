"""The CPUs, GPUs and memory that jobs share, and whether one more job fits."""

import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trouper.jobs.errand import Crashed, NoAnswer, ask
from trouper.jobs.record import Demand, Grant
from trouper.jobs.site import Site
from trouper.machine import usable_cpus
from trouper.spec.job import Job

_FRESH_SECONDS, _SECONDS_TO_COUNT = 10, 60


def demand_of(job: Job) -> Demand:
    """Before its memory is known."""
    resources, groups = job.resources, job.rollout.groups
    shards, threads = (
        sum(group.count for group in groups),
        usable_cpus() if resources.threads == "auto" else resources.threads,
    )
    actors = shards if resources.actors == "auto" else min(resources.actors, shards)
    gpu_shards = sum(group.count for group in groups if group.device == "cuda")
    return Demand(
        cpus=actors + resources.learners * threads,
        gpus=resources.learners * (resources.device != "cpu") + gpu_shards,
        least_gpus=resources.learners if resources.device == "cuda" else int(gpu_shards > 0),
    )


@dataclass(frozen=True)
class Stock:
    name: str
    cpus: int = 0
    gpus: int = 0
    memory: int = 0
    problem: str = ""  # why it can't be counted

    def lack(self, demand: Demand) -> str:
        """Why a job couldn't start even if nothing else ran."""
        if self.problem or not self.cpus:
            return self.problem or f"{self.name} has no CPUs; add a node"
        if demand.least_gpus > self.gpus:
            return f"it needs {_some(demand.least_gpus, 'GPU')}, and {self.name} has {self.gpus}"
        if demand.memory > self.memory:
            return f"it needs {_gibibytes(demand.memory)} of memory, and {self.name} has {_gibibytes(self.memory)}"
        return ""

    def grant(self, demand: Demand, given: Sequence[Grant]) -> Grant | str:
        """Or else why it must wait. A job that would use more than there is takes all of it."""
        own = [grant for grant in given if grant.pool == self.name]
        cpus, free_cpus = min(demand.cpus, self.cpus), max(0, self.cpus - sum(grant.cpus for grant in own))
        gpus, taken = min(demand.gpus, self.gpus), {gpu for grant in own for gpu in grant.gpus}
        free_gpus = [gpu for gpu in range(self.gpus) if gpu not in taken]
        free_memory = max(0, self.memory - sum(grant.memory for grant in own))
        if cpus > free_cpus:
            return f"it needs {_some(cpus, 'CPU')}, and {self.name} has {free_cpus} of {self.cpus} free"
        if gpus > len(free_gpus):
            return f"it needs {_some(gpus, 'GPU')}, and {self.name} has {len(free_gpus)} of {self.gpus} free"
        if demand.memory > free_memory:
            return f"it needs {_gibibytes(demand.memory)} of memory, and {self.name} has {_gibibytes(free_memory)} free"
        return Grant(pool=self.name, cpus=cpus, gpus=tuple(free_gpus[:gpus]), memory=demand.memory)


class Pool:
    """This machine is counted once. A cluster is counted again and again, while jobs wait for it."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._name = "the cluster" if site.ray else socket.gethostname()
        self._stock, self._counted, self._counting = Stock(self._name), 0.0, threading.Lock()
        self._count()

    @property
    def stock(self) -> Stock:
        """The last count."""
        return self._stock

    def refresh(self) -> None:
        """Returns at once."""
        stale = time.monotonic() - self._counted > _FRESH_SECONDS and (self._site.ray or self._stock.problem)
        if stale and not self._counting.locked():
            threading.Thread(target=self._count, daemon=True).start()

    def _count(self) -> None:
        with self._counting:
            try:
                found = ask(self._site, "trouper.jobs.census", {"ray": self._site.ray}, _SECONDS_TO_COUNT)
            except (NoAnswer, Crashed, OSError) as error:
                found = {"problem": f"{self._name} could not be counted: {str(error) or 'it gave no answer'}"}
            stock = Stock(self._name, **found)
            self._stock, self._counted = replace(stock, cpus=self._site.limits.cpus or stock.cpus), time.monotonic()


def _some(count: int, unit: str) -> str:
    return f"{count} {unit}{'s' * (count != 1)}"


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
