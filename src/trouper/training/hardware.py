"""Resolving a job's devices and precision, which its result depends on."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trouper.devices.settings import DeviceName, DeviceSettings, has_gpu, usable_gpus, why_no_gpu
from trouper.envs.source import EnvSource
from trouper.errors import JobError, Key
from trouper.machine import usable_cpus
from trouper.spaces import Spaces
from trouper.spec.job import Job, ResourceSettings, changed
from trouper.training.gpu_needs import gpu_share, has_few_tensor_envs, has_heavy_learner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    """Of this machine, or of a cluster."""

    cpus: int
    gpus: int
    cluster: bool = False
    most_actors: int = sys.maxsize  # for `actors: auto`
    unusable: str = ""  # why torch can't use the GPUs that it has, if it has any
    is_shared: bool = False  # whether a scheduler may take CPUs back in mid-run

    @staticmethod
    def here(job: Job) -> "Capacity":
        if not may_use_a_gpu(job):
            return Capacity(usable_cpus(), 0)
        return Capacity(usable_cpus(), usable_gpus(), unusable=why_no_gpu() if has_gpu() else "")


def may_use_a_gpu(job: Job) -> bool:
    return job.resources.device == "auto" or bool(asks_for_cuda(job))


def asks_for_cuda(job: Job) -> Key:
    """The first key that does, if any."""
    keys: list[Key] = [("resources", "device")] * (job.resources.device == "cuda")
    keys += [("rollout", "shards", i, "device") for i, group in enumerate(job.rollout.groups) if group.device == "cuda"]
    return keys[0] if keys else ()


def with_devices(job: Job, capacity: Capacity) -> Job:
    """Comes before the envs are built, since a tensor env needs its device. `with_fitting_gpu` follows."""
    resources = job.resources
    if (key := asks_for_cuda(job)) and not capacity.gpus:
        name, why = ".".join(map(str, key)), "the cluster has no GPU" if capacity.cluster else why_no_gpu()
        raise JobError(f"{name} is cuda, but {why}; set {name}=cpu", key)
    device = resources.device
    if device == "auto":
        is_small = not key and has_few_tensor_envs(job) and not has_heavy_learner(job)
        device = "cuda" if capacity.gpus and not is_small else "cpu"
    cuda, precision, graphs = bool(key) or device == "cuda", resources.precision, resources.graphs
    if precision in ("auto", "tf32"):
        precision = "tf32" if cuda else "fp32"
    if graphs == "auto":  # The user's network may not be capturable, and a capture with NCCL in it is fragile.
        calls_own_code = bool(job.network.own_modules) or bool(getattr(job.algorithm, "mirror_weight", 0))
        graphs = True if resources.learners == 1 and not calls_own_code else "rollouts"
    return changed(job, "resources", device=device, precision=precision, graphs=graphs if cuda else False)


def with_fitting_gpu(
    job: Job, asked: ResourceSettings, capacity: Capacity, sources: Sequence[EnvSource], spaces: Sequence[Spaces]
) -> Job:
    """Now that its envs are known, a small job that was `asked` to choose takes the CPU, or only a share of a GPU."""
    has_gpu_shards = any(source.on_gpu for source in sources)
    if asked.device == "auto":
        has_simulator = any(source.tensors for source in sources) and not has_few_tensor_envs(job)
        if not (has_gpu_shards or has_simulator or has_heavy_learner(job, spaces)):
            return with_devices(changed(job, "resources", **dict(asked) | {"device": "cpu"}), capacity)
        if capacity.unusable:
            log.warning(
                f"this job would gain from the GPU, but trains on the CPU, because {capacity.unusable}. "
                "With resources.device=cpu, this is not said again"
            )
    if job.resources.device == "cuda" and job.resources.gpu_share == "auto":
        return changed(job, "resources", gpu_share=gpu_share(job, spaces, has_gpu_shards))
    return job


def device_settings(job: Job, name: DeviceName | str, for_updates: bool = False) -> DeviceSettings:
    """For a resolved job."""
    resources: Any = job.resources
    graphs = resources.graphs is True if for_updates else bool(resources.graphs)
    return DeviceSettings("cuda", resources.precision, graphs) if name == "cuda" else DeviceSettings()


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
