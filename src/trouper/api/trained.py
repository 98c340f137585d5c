"""A trained run's weights, with all that using them needs besides."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from trouper.arrays import State
from trouper.digests import digest_of
from trouper.errors import JobError, RunError, dotted
from trouper.networks.model_config import ModelConfig
from trouper.objects import Objects, is_placeholder
from trouper.spec import reach
from trouper.spec.draft import Draft, Overrides
from trouper.spec.job import Job
from trouper.spec.job_code import code_of
from trouper.storage.checkpoints import Checkpoints, SavedPolicy
from trouper.training.resuming import differences
from trouper.training.saved_runs import RunLike, SavedRun, Untrusted, head_of

log = logging.getLogger(__name__)

_FIXED = ("network", "algorithm", "normalize", "league")


def model_config_of(saved: SavedPolicy, objects: Objects | None = None) -> ModelConfig:
    """Describes a saved policy's model, without kernels, so that acting compiles nothing."""
    job = _draft(saved, objects or Objects()).job()
    code = code_of(job, ["network"], [os.getcwd()])  # The run may have come from another machine.
    return ModelConfig(saved.spaces, job.network, job.normalize, head_of(saved, job), code)


@dataclass(frozen=True)
class Trained:
    saved: SavedPolicy  # of all of the run's policies
    learner_state: Callable[[], State]  # which is read only for the critics
    objects: Objects = field(default_factory=Objects)
    untrusted: Untrusted = field(default_factory=Untrusted)
    digests: dict[str, str] = field(default_factory=dict)  # of the objects that it was trained with, by their keys

    @staticmethod
    def open(run: RunLike, checkpoint: str | int | None, trust_code: bool) -> "Trained":
        saved, untrusted = (source := SavedRun.open(run, trust_code)).policy_and_untrusted(checkpoint)
        state, digests = (
            _StoredState(source.folder.checkpoints, saved.env_steps),
            source.folder.provenance().get("code"),
        )
        return Trained(saved, state, untrusted=untrusted, digests=digests or {})

    def draft(self) -> Draft:
        return _draft(self.saved, self.objects)

    def overridden(self, overrides: Overrides) -> Self:
        if not overrides:
            return self
        draft = self.draft().override(overrides)
        self.require_same_policy(draft)
        return replace(self, saved=replace(self.saved, job=draft.text()), objects=draft.job().objects)

    def require_same_policy(self, draft: Draft) -> None:
        """Only the objects that the caller gave may be given again."""
        before, after = (_fixed_sections(job) for job in (self.draft().job(), draft.job()))
        with draft.locating():
            for key, _, _ in differences(before, after):
                raise JobError(f"the {key[0]} of a trained policy can't be changed, as {dotted(key)} would be", key)
        job = draft.job()
        for key, name in reach.from_caller(job):
            is_known = (
                key[0] == "network" and is_placeholder(name) and name in job.objects and dotted(key) in self.digests
            )
            if is_known and digest_of(job.objects[name]).hash != self.digests[dotted(key)]:
                log.warning(f"{dotted(key)} has other code or variables than the policy was trained with")


def _fixed_sections(job: Job) -> dict[str, Any]:
    return job.model_dump(include=set(_FIXED))


def _draft(saved: SavedPolicy, objects: Objects) -> Draft:
    draft = Draft.from_text(saved.job, "the checkpoint's job")
    draft.objects = objects.as_dict()
    return draft


@dataclass(frozen=True)
class _StoredState:
    checkpoints: Checkpoints
    step: int

    def __call__(self) -> State:
        try:
            state: State = self.checkpoints.state(self.step)["learner"]
        except (RunError, KeyError):
            raise ValueError(
                f"the critics are in the training state of step {self.step:,}, which {self.checkpoints.folder} "
                "doesn't hold, or no longer does; load a newer checkpoint, from a whole run folder"
            ) from None
        return state
