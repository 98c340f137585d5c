"""The CPUs, GPUs and memory that jobs share, and whether one more job fits."""

import json
import selectors
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trouper.machine import usable_cpus
from trouper.service.jobs.record import Demand, Grant, Record
from trouper.service.jobs.server_context import ServerContext, python
from trouper.service.jobs.subprocesses import kill_group
from trouper.spec.job import Job

_SECONDS_AT_FIRST, _SECONDS_OF_SILENCE, _LONGEST_PAUSE_SECONDS = 30, 10, 10


def demand_of(job: Job) -> Demand:
    """Before its memory is known. A job that is not resolved yet may want a whole GPU."""
    resources, groups = job.resources, job.rollout.groups
    shards, threads = (
        sum(group.count for group in groups),
        usable_cpus() if resources.threads == "auto" else resources.threads,
    )
    actors = shards if resources.actors == "auto" else min(resources.actors, shards)
    gpu_shards = sum(group.count for group in groups if group.device == "cuda")
    # An actor or an inference server with a GPU takes the rest of the learner's.
    has_tensors = any((group.env or job.env).may_give_tensors for group in groups)
    has_others = resources.actors != 0 and (gpu_shards or has_tensors or job.rollout.inference == "central")
    return Demand(
        cpus=actors + resources.learners * threads + (job.rollout.inference == "central" and resources.actors != 0),
        gpus=resources.learners * (resources.device != "cpu") + gpu_shards,
        least_gpus=resources.learners if resources.device == "cuda" else int(gpu_shards > 0),
        gpu_share=1 if resources.gpu_share == "auto" or has_others or resources.learners > 1 else resources.gpu_share,
    )


def gpus_with_room(count: int, share: float, grants: Sequence[Grant]) -> list[int]:
    """Gives the fullest first, so that small jobs leave whole GPUs for large ones."""
    loads = [sum(grant.gpu_share for grant in grants if gpu in grant.gpus) for gpu in range(count)]
    return sorted((gpu for gpu in range(count) if round(loads[gpu] + share, 6) <= 1), key=lambda gpu: -loads[gpu])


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
            return f"it needs {_some(demand.least_gpus, 'GPU')}, and {self.name} has {self.gpus}"
        if demand.memory > self.memory:
            return f"it needs {_gibibytes(demand.memory)} of memory, and {self.name} has {_gibibytes(self.memory)}"
        return ""

    def in_use(self, running: Sequence[Record]) -> list[Grant]:
        """A running job spreads onto the CPUs that join, as far as it has use for them, before another job gets any."""
        own = (job for job in running if job.lease and job.lease.grant.pool == self.name)
        return [job.lease.grant.but(cpus=min(job.demand.cpus, self.cpus)) for job in own if job.lease]

    def grant(self, demand: Demand, own: Sequence[Grant]) -> Grant | str:
        """Or else why it must wait. A job that would use more than there is takes all of it."""
        cpus, free_cpus = min(demand.cpus, self.cpus), max(0, self.cpus - sum(grant.cpus for grant in own))
        gpus, free_gpus = min(demand.gpus, self.gpus), gpus_with_room(self.gpus, demand.gpu_share, own)
        free_memory = max(0, self.memory - sum(grant.memory for grant in own))
        if cpus > free_cpus:
            return f"it needs {_some(cpus, 'CPU')}, and {self.name} has {free_cpus} of {self.cpus} free"
        if gpus > len(free_gpus):
            return f"it needs {_some(gpus, 'GPU')}, and {self.name} has {len(free_gpus)} of {self.gpus} free"
        if demand.memory > free_memory:
            return f"it needs {_gibibytes(demand.memory)} of memory, and {self.name} has {_gibibytes(free_memory)} free"
        taken = tuple(free_gpus[:gpus])
        return Grant(pool=self.name, cpus=cpus, gpus=taken, gpu_share=demand.gpu_share, memory=demand.memory)


class Pool:
    """This machine is counted once. A process of its own follows a cluster, and starts again if it ends."""

    def __init__(self, context: ServerContext) -> None:
        """Waits a while for the first count."""
        self._context, self._name = context, "the cluster" if context.ray else socket.gethostname()
        self.stock = Stock(self._name, problem=f"{self._name} has yet to answer")
        self._counted = threading.Event()
        threading.Thread(target=self._follow, name="cluster-monitor", daemon=True).start()
        self._counted.wait(_SECONDS_AT_FIRST)

    def _follow(self) -> None:
        pause = 1.0
        while self._context.ray or self.stock.problem:
            heard = None
            with suppress(OSError):
                for heard in self._counts():
                    self._note(heard)
            if not heard or (self._context.ray and "problem" not in heard):
                self._note({"problem": f"{self._name} gives no answer"})
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if not heard or "problem" in heard else 1
            time.sleep(pause)

    def _counts(self) -> Iterator[dict[str, Any]]:
        command, seconds = (
            python("trouper.service.jobs.cluster_monitor", *filter(None, [self._context.ray])),
            _SECONDS_AT_FIRST,
        )
        quiet, environment = subprocess.DEVNULL, self._context.secrets.environment()
        with subprocess.Popen(
            command, 0, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, env=environment, start_new_session=True
        ) as process:
            assert process.stdout
            try:
                with selectors.DefaultSelector() as selector:
                    selector.register(process.stdout, selectors.EVENT_READ)
                    while selector.select(seconds) and (line := process.stdout.readline()).endswith(b"\n"):
                        yield json.loads(line)
                        seconds = _SECONDS_OF_SILENCE
            finally:
                kill_group(process)

    def _note(self, count: dict[str, Any]) -> None:
        stock = Stock(self._name, **count)
        self.stock = replace(stock, cpus=self._context.limits.cpus or stock.cpus) if stock.cpus else stock
        self._counted.set()


def _some(count: int, unit: str) -> str:
    return f"{count} {unit}{'s' * (count != 1)}"


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
