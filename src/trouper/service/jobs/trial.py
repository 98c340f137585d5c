"""The process that tries a job's env as it is submitted, so that a mistake is refused now, not found next morning."""

import logging
import sys
from pathlib import Path
from typing import Any

from trouper.api.training import rehearse
from trouper.errors import JobError, RunError
from trouper.service.jobs.errors import NotAllowed
from trouper.service.jobs.opening import opened
from trouper.service.jobs.permissions import Permissions, parent_job
from trouper.service.jobs.subprocesses import answer
from trouper.service.scheduling.demand import demand_of
from trouper.spec.draft import job_text
from trouper.training.hardware import Capacity
from trouper.training.placement import can_move
from trouper.training.scaling import why_resume_is_inexact


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def try_job(
    text: str, code: str | None, permissions: dict[str, Any], cluster: dict[str, int] | None, thorough: bool
) -> dict[str, Any]:
    logging.getLogger("trouper").addHandler(warnings := _Warnings())
    try:
        draft = opened(text, Path(code) if code else None, Permissions(**permissions))
        capacity = Capacity(cluster["cpus"], cluster["gpus"], cluster=True) if cluster else None
        # A cluster may grow, so the scheduler judges its memory.
        nodes = [sys.maxsize] if cluster else None
        if has_parent := parent_job(job := draft.job()):  # Only its runner is given that job's files.
            job = job.model_copy(update={"continue_from": None})
        plan = rehearse(job, draft.folder, "check" if thorough else "elsewhere", capacity, nodes)
    except (JobError, RunError) as error:
        return {"error": str(error), "key": getattr(error, "key", ()), "forbidden": isinstance(error, NotAllowed)}
    memory = sum(shard.memory for shard in plan.replay_shards)
    # Its size is known only with its own networks, and its share is settled only where there are GPUs.
    knows_gpus = not has_parent and (capacity or Capacity.here(job)).gpus
    gpus = demand_of(plan.job).model_dump(include={"gpus", "gpu_share"}) if knows_gpus else {}
    inexact = why_resume_is_inexact(plan)
    can_shrink = not inexact and can_move(plan, tuple(range(plan.shards)))
    demand = gpus | {"memory": memory} | ({} if can_shrink else {"spare_cpus": 0})
    found = {"resolved": job_text(plan.job), "warnings": warnings.messages, "inexact": inexact}
    return found | {"demand": demand}


if __name__ == "__main__":
    answer(try_job)
