"""Finding the run that an algorithm names as its `teacher`, and checking that it can teach this job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trouper.errors import JobError, RunError
from trouper.networks.model_config import TrainedModel
from trouper.spaces import Spaces
from trouper.spec.job import Job, changed
from trouper.spec.job_code import code_of
from trouper.training.resolving import model_config_for
from trouper.training.saved_runs import SavedRun, head_of

_KEY = ("algorithm", "teacher")


def with_teacher(job: Job, folder: Path | None, spaces: Sequence[Spaces]) -> tuple[Job, TrainedModel | None]:
    """The step is written down, so that job.yaml never names other weights after the teacher has trained on."""
    if not (wanted := job.algorithm.named_teacher):
        return job, None
    try:
        saved = (run := SavedRun.named_by(wanted, folder)).policy(wanted.checkpoint).named(None)
        old = run.draft(saved).job()
        code = code_of(old, ["network"])
    except (JobError, RunError) as error:
        raise JobError(f"algorithm.teacher: {error}", _KEY) from None
    if problem := next(filter(None, (_problem(old, saved.spaces, own) for own in spaces)), ""):
        raise JobError(f"the policy of {run.name} can't teach this job: {problem}", _KEY)
    config = model_config_for(old, saved.spaces, code, head_of(saved, old))
    config = replace(config, bf16=False, kernels=job.resources.kernels)
    pinned = wanted.model_copy(update={"run": run.name, "checkpoint": saved.env_steps})
    return changed(job, "algorithm", teacher=pinned), TrainedModel(config, saved.weights)


def _problem(old: Job, theirs: Spaces, ours: Spaces) -> str:
    if old.network.memory != "none":
        return "it is recurrent, and stored steps lack its hidden state. Train a teacher that sees the whole state"
    if theirs.action != ours.action:
        return "its actions are other than this env's"
    declared = [leaf.declared() for leaf in ours.inputs]
    if lacking := next((leaf for leaf in theirs.visible if leaf.declared() not in declared), None):
        return (
            f"it needs {lacking.label} of shape {lacking.shape}, which this env doesn't give. Keep every key in the "
            "env, and hide some from the student with network.critic_only"
        )
    return ""
