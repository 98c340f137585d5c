"""The process that counts what a Ray cluster, or this machine, has. Ray ends a process whose cluster goes away."""

from typing import Any

from trouper.devices.settings import usable_gpus
from trouper.errors import JobError
from trouper.jobs.errand import answer
from trouper.machine import usable_cpus, usable_memory
from trouper.runtime.launch import existing_runtime


def count(ray: str | None) -> dict[str, Any]:
    if not ray:
        return {"cpus": usable_cpus(), "gpus": usable_gpus(), "memory": usable_memory()}
    try:
        with existing_runtime(ray) as cluster:
            return {"cpus": cluster.cpus(), "gpus": cluster.gpus(usable=False), "memory": sum(cluster.memories())}
    except JobError as error:
        return {"problem": str(error)}


if __name__ == "__main__":
    answer(count)
