"""The process that counts what a Ray cluster, or this machine, has. Ray ends a process whose cluster goes away.

Usage: python -m trouper.service.jobs.cluster_monitor [RAY_ADDRESS]

It prints a line of JSON: once for this machine, and again and again for a cluster.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from trouper.devices.settings import usable_gpus
from trouper.errors import JobError
from trouper.machine import usable_cpus, usable_memory
from trouper.runtime.launch import existing_runtime
from trouper.service.jobs.subprocesses import end_with

_PAUSE_SECONDS = 1


def counts(ray: str | None) -> Iterator[dict[str, Any]]:
    if not ray:
        yield {"cpus": usable_cpus(), "gpus": usable_gpus(), "memory": usable_memory(), "nodes": 1}
        return
    try:
        with existing_runtime(ray) as cluster:
            while True:
                cpus, memory = [int(node.cpus) for node in cluster.nodes()], sum(cluster.memories())
                yield {"cpus": sum(cpus), "gpus": cluster.gpus(), "memory": memory, "nodes": len(cpus)}
                time.sleep(_PAUSE_SECONDS)
    except JobError as error:
        yield {"problem": str(error)}


if __name__ == "__main__":
    threading.Thread(target=end_with, args=[os.getppid()], daemon=True).start()
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        for count in counts(next(iter(sys.argv[1:]), None)):
            print(json.dumps(count), file=output, flush=True)
