"""The process that counts what a Ray cluster, or this machine, has. Ray ends a process whose cluster goes away.

Usage: python -m trouper.service.jobs.cluster_monitor [RAY_ADDRESS]

It prints a line of JSON: once for this machine, and again and again for a cluster. To each of those, its server answers
with a line that says what to ask of the cluster's autoscaler.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

from trouper.devices.settings import usable_gpus
from trouper.errors import JobError
from trouper.machine import usable_cpus, usable_memory
from trouper.runtime.launch import existing_runtime
from trouper.service.jobs.subprocesses import end_with

_PAUSE_SECONDS, _SECONDS_TO_WITHDRAW = 1, 10
_SECONDS_BETWEEN_REQUESTS = 10  # Another server that stops withdraws the request, which is the cluster's only one.


def counts(ray: str | None) -> Generator[dict[str, Any], None, None]:
    if not ray:
        yield {"cpus": usable_cpus(), "gpus": usable_gpus(), "memory": usable_memory(), "nodes": 1}
        return
    try:
        with existing_runtime(ray) as cluster:
            requested, due = list[Any](), 0.0
            try:
                while True:
                    cpus, memory = [int(node.cpus) for node in cluster.nodes()], sum(cluster.memories())
                    yield {"cpus": sum(cpus), "gpus": cluster.gpus(), "memory": memory, "nodes": len(cpus)}
                    if not (line := sys.stdin.readline()):
                        return
                    if (wanted := json.loads(line)) != requested or (wanted and time.monotonic() > due):
                        cluster.request([bundle for bundle, count in wanted for _ in range(count)])
                        requested, due = wanted, time.monotonic() + _SECONDS_BETWEEN_REQUESTS
                    time.sleep(_PAUSE_SECONDS)
            finally:
                if requested:  # or the cluster would keep its size with no server to use it
                    cluster.request([])
    except JobError as error:
        yield {"problem": str(error)}


if __name__ == "__main__":
    threading.Thread(target=end_with, args=[os.getppid(), _SECONDS_TO_WITHDRAW], daemon=True).start()
    with os.fdopen(os.dup(1), "w") as output, closing(counts(next(iter(sys.argv[1:]), None))) as found:
        os.dup2(2, 1)
        for count in found:
            print(json.dumps(count), file=output, flush=True)
