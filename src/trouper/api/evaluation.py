"""Scoring a saved policy."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from trouper.api.video import filming, render_without_a_screen
from trouper.errors import JobError
from trouper.machine import one_thread
from trouper.spaces import Stacks
from trouper.spec.draft import Draft
from trouper.spec.job import EvaluationSettings
from trouper.storage.run_folder import RunFolder
from trouper.training.hardware import for_scoring
from trouper.training.plan import make_plan
from trouper.workers.apart import evaluate_anywhere
from trouper.workers.evaluation import Score

log = logging.getLogger(__name__)


def evaluate_run(
    run: str | os.PathLike[str], overrides: Iterable[str] = (), checkpoint: str | None = None, video: Path | None = None
) -> Score:
    """Plays episodes in this process. `overrides` may change `evaluation`, the seed, or the env within its spaces.

    A `video` shows one further episode.
    """
    if video:
        render_without_a_screen()
    folder = RunFolder.existing(run)
    saved = folder.checkpoints.policy(checkpoint)
    draft = Draft.from_text(saved.job, f"the job of {run}")
    trained = draft.job()
    job = draft.override(overrides).job()
    job = job.model_copy(update={"env": job.env.acting_as(trained.env)})
    with draft.locating():
        for section in ("network", "algorithm", "normalize", "league"):
            if getattr(job, section) != getattr(trained, section):
                raise JobError(f"the {section} of a trained policy can't be changed", (section,))
        plan = make_plan(for_scoring(job), None, stacks=Stacks(), trained=saved)
        plan.require_spaces(saved)
    settings = job.evaluation or EvaluationSettings()
    if video:
        trial = replace(plan.trial(settings, "video"), source=plan.sources.own.filmed(), episodes=1)
        with one_thread(), filming(video) as film:
            evaluate_anywhere(plan.setup, trial, saved.weights, film)
    with one_thread():  # On other starts than those that picked the best checkpoint, which would flatter it.
        score = evaluate_anywhere(plan.setup, plan.trial(settings, "held-out evaluation"), saved.weights)
    if score.unfinished:
        log.warning(
            f"{score.unfinished} episodes were still going after {settings.max_length:,} steps, and were "
            "scored there; evaluation.max_length=N changes that"
        )
    return score
