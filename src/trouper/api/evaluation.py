"""Scoring a saved policy."""

import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trouper.api.video import filming, render_without_a_screen
from trouper.datasets.writing import writing
from trouper.errors import JobError
from trouper.machine import one_thread
from trouper.rollout.apart import evaluate_anywhere, record
from trouper.rollout.evaluation import Score, Trial, describe_unfinished
from trouper.spaces import Stacks
from trouper.spec.draft import Draft, job_text
from trouper.spec.job import EvaluationSettings, changed
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.hardware import for_scoring
from trouper.training.plan import Plan, make_plan
from trouper.training.saved_runs import RunLike, SavedRun

log = logging.getLogger(__name__)


def evaluate_run(
    run: RunLike,
    overrides: Sequence[str] = (),
    checkpoint: str | None = None,
    video: Path | None = None,
    dataset: str | None = None,
    trust_code: bool = False,
) -> Score:
    """Plays episodes in this process. `overrides` may change `evaluation`, the seed, or the env within its spaces.

    A `video` shows one further episode. The scored ones are recorded as the `dataset`, if one is named.
    """
    if video:
        render_without_a_screen()
    saved = (source := SavedRun.open(run, trust_code)).policy(checkpoint)
    trained = (draft := source.draft(saved)).job()
    if any(re.match(r"\s*env[.=]", text) for text in overrides) and trained.evaluation and trained.evaluation.env:
        # They are meant for the env that is played, and evaluation.env would be laid over them.
        played = changed(trained.model_copy(update={"env": trained.evaluated_env}), "evaluation", env=None)
        draft = Draft.from_text(job_text(played), f"the job of {source.name}")
    source.require_consent(saved, job := draft.override(overrides).job())
    job = job.model_copy(update={"env": job.env.acting_as(trained.env)})
    with draft.locating():
        for section in ("network", "algorithm", "normalize", "league"):
            if getattr(job, section) != getattr(trained, section):
                raise JobError(f"the {section} of a trained policy can't be changed", (section,))
        plan = make_plan(for_scoring(job), None, "score", Stacks(), trained=saved)
        plan.require_spaces(saved)
    settings = job.evaluation or EvaluationSettings()
    if video:
        trial = replace(plan.trial(settings, "video"), source=plan.sources.evaluated.filmed(), episodes=1)
        with one_thread(), filming(video.absolute()) as film:
            evaluate_anywhere(plan.setup, trial, saved.weights, film)
    with one_thread():  # On other starts than those that picked the best checkpoint, which would flatter it.
        trial = plan.trial(settings, "held-out evaluation")
        score = _record(plan, trial, saved, dataset) if dataset else evaluate_anywhere(plan.setup, trial, saved.weights)
    if score.unfinished:
        log.warning(describe_unfinished(score, settings.max_length))
    return score


def _record(plan: Plan, trial: Trial, saved: SavedPolicy, name: str) -> Score:
    job = plan.job
    if plan.policy_mapping:
        raise JobError(f"{job.env.name} has several agents, and a Minari dataset has one; leave out --record")
    how = "its most likely actions" if trial.deterministic else "sampled actions"
    about = {
        "algorithm_name": job.algorithm.name,
        "description": f"Trouper's {job.algorithm.name} on {job.env.name} after {saved.env_steps:,} steps, with {how}.",
    }
    with writing(name, plan.spaces, *trial.source.declarations(), about) as writer:
        score = record(plan.setup, trial, saved.weights, writer.add)
    print(f"recorded {score.episodes} episodes in {writer.path}", file=sys.stderr)
    return score
