"""Waiting for workers to start, which a busy cluster may put off for ever."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from trouper.errors import WorkerLost
from trouper.runtime.base import Runtime, Worker
from trouper.training.incidents import Incidents

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 15


def come_up(runtime: Runtime, roles: Mapping[Worker[Any], str], incidents: Incidents) -> None:
    """Records each worker's process as it starts."""
    waiting = {worker.ready: worker for worker in roles}
    started, warned = time.monotonic(), False
    while waiting:
        for ready in runtime.wait(list(waiting), 1, timeout=1):
            incidents.started(roles[waiting.pop(ready)], runtime.get(ready))
        if (worker := next(iter(waiting.values()), None)) and runtime.is_stranded(worker):
            raise WorkerLost(f"a node left the cluster while {worker.name} was starting", worker.name)
        if waiting and time.monotonic() - started > _PATIENCE_SECONDS:
            if not warned:
                log.warning(
                    f"waiting for {len(waiting)} workers to start: the cluster has {runtime.cpus()} CPUs, and they, "
                    "its GPUs or its memory may be taken. Free some, add a node, or lower resources.actors."
                )
            warned = True
            incidents.stop.raise_if_made()
