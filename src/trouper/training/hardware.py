"""Resolving a job's devices and precision, which its result depends on."""

import sys
from dataclasses import dataclass
from typing import Any

from trouper.devices.settings import DeviceName, DeviceSettings, usable_gpus, why_no_gpu
from trouper.errors import JobError, Key
from trouper.machine import usable_cpus
from trouper.spec.job import Job, changed


@dataclass(frozen=True)
class Capacity:
    """Of this machine, or of a cluster."""

    cpus: int
    gpus: int
    cluster: bool = False
    most_actors: int = sys.maxsize  # for `actors: auto`

    @staticmethod
    def here(job: Job) -> "Capacity":
        return Capacity(usable_cpus(), usable_gpus() if job.resources.device == "auto" or asks_for_cuda(job) else 0)


def asks_for_cuda(job: Job) -> Key:
    """The first key that does, if any."""
    keys: list[Key] = [("resources", "device")] * (job.resources.device == "cuda")
    keys += [("rollout", "shards", i, "device") for i, group in enumerate(job.rollout.groups) if group.device == "cuda"]
    return keys[0] if keys else ()


def with_devices(job: Job, capacity: Capacity) -> Job:
    resources = job.resources
    if (key := asks_for_cuda(job)) and not capacity.gpus:
        name, why = ".".join(map(str, key)), "the cluster has no GPU" if capacity.cluster else why_no_gpu()
        raise JobError(f"{name} is cuda, but {why}; set {name}=cpu", key)
    device = resources.device if resources.device != "auto" else "cuda" if capacity.gpus else "cpu"
    cuda, precision, graphs = bool(key) or device == "cuda", resources.precision, resources.graphs
    if precision in ("auto", "tf32"):
        precision = "tf32" if cuda else "fp32"
    if graphs == "auto":  # The user's network may not be capturable, and a capture with NCCL in it is fragile.
        graphs = resources.learners == 1 and not job.network.own_modules
    return changed(job, "resources", device=device, precision=precision, graphs=graphs and cuda)


def device_settings(job: Job, name: DeviceName | str) -> DeviceSettings:
    """For a resolved job."""
    resources: Any = job.resources
    return DeviceSettings("cuda", resources.precision, resources.graphs) if name == "cuda" else DeviceSettings()


def for_scoring(job: Job) -> Job:
    """With only the evaluated env, on whichever device this machine has. The sizes stay, since keys depend on them."""
    gpus = Capacity.here(job).gpus
    groups, job = job.rollout.groups, job.model_copy(update={"dataset": None, "callbacks": ()})
    if isinstance(job.rollout.shards, tuple):
        device = next((group.device for group in groups if group.env in (None, job.env) and gpus), "cpu")
        job = changed(
            job, "rollout", shards=tuple(g.model_copy(update={"env": None, "device": device}) for g in groups)
        )
    if job.evaluation:
        job = changed(job.model_copy(update={"env": job.evaluated_env}), "evaluation", env=None)
    return job if gpus else changed(job, "resources", device="cpu")
