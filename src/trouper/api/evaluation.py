"""Scoring a saved policy."""

import inspect
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trouper.api.policy import Policy
from trouper.api.trained import Trained
from trouper.api.video import filming, render_without_a_screen
from trouper.datasets.writing import writing
from trouper.envs import forms
from trouper.envs.builder import BuiltEnv
from trouper.envs.forms import Form
from trouper.errors import JobError
from trouper.machine import one_thread
from trouper.rollout.apart import evaluate_anywhere, record
from trouper.rollout.evaluation import Score, Trial, describe_unfinished
from trouper.spec.draft import Overrides, job_text
from trouper.spec.job import EvaluationSettings, changed
from trouper.spec.job_code import FOR_ENVS
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.plan import Plan, scoring_plan
from trouper.training.saved_runs import RunLike

__all__ = ["Score", "evaluate", "evaluate_run"]

log = logging.getLogger(__name__)


def evaluate(
    policy_or_run: Policy | RunLike,
    env: Any = None,
    episodes: int = 20,
    *,
    deterministic: bool | None = None,
    seed: int | None = None,
    video: str | os.PathLike[str] | None = None,
    checkpoint: str | int | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Score:
    """Plays episodes in this process, apart from those of training and of its evaluations.

    Args:
        policy_or_run: A `Policy`, or what `load_policy` takes. With several agents, all of its run's policies play.
        env: An id, a factory, an env itself, or keys as `evaluation.env` takes. By default, the job's evaluated env.
        deterministic: Whether to take the most likely actions. By default it does, unless the job's evaluation doesn't.
        seed: Picks other episodes.
        video: An .mp4 or a .gif, in which to film one further episode.
        checkpoint: As for `load_policy`, like `trust_code`.
        overrides: Keys of the job to replace, and any Python object that it had.
    """
    if isinstance(policy_or_run, Policy) and checkpoint is not None:
        raise JobError("a policy has one set of weights; pass its run to choose a checkpoint")
    if not isinstance(policy_or_run, Policy | str | os.PathLike):
        raise JobError(f"evaluate takes a trouper.Policy or a run folder, not a {type(policy_or_run).__name__}")
    if not (env is None or isinstance(env, str | Mapping) or callable(env) or hasattr(env, "step")):
        raise JobError(f"env must be an id, a factory, an env or a dict of keys, not {env!r:.60}; name episodes=")
    trained = (
        policy_or_run.trained
        if isinstance(policy_or_run, Policy)
        else Trained.open(policy_or_run, checkpoint, trust_code)
    )
    chosen = {"evaluation.episodes": episodes, "evaluation.deterministic": deterministic, "seed": seed}
    keys = {key: value for key, value in chosen.items() if value is not None}
    if not trained.draft().job().tracking.info:
        keys["tracking.info"] = True
    with ExitStack() as exits:
        if hasattr(env, "step") and not inspect.isclass(env):
            env = {"factory": exits.enter_context(_borrowed(env)), "isolated": False}
            keys["evaluation.envs"] = 1
        keys |= {} if env is None else {"evaluation.env": env}
        return _score(trained, keys | dict(overrides or {}), Path(video) if video else None, None)


def evaluate_run(
    run: RunLike,
    overrides: Sequence[str] = (),
    checkpoint: str | None = None,
    video: Path | None = None,
    dataset: str | None = None,
    trust_code: bool = False,
) -> Score:
    """Does the command's work. The scored episodes are recorded as the `dataset`, if one is named."""
    return _score(Trained.open(run, checkpoint, trust_code), overrides, video, dataset)


@contextmanager
def _borrowed(env: Any) -> Iterator[BuiltEnv]:
    """Keeps the caller's env open, where an evaluation would close its own."""
    if forms.form_of(env) in (Form.VECTOR, Form.OTHER):
        raise JobError("evaluate plays a single env; for a batch, pass {'factory': make, 'batched': True}")
    vars(env)["close"] = lambda: None
    try:
        yield BuiltEnv(env)
    finally:
        del vars(env)["close"]


def _score(trained: Trained, overrides: Overrides, video: Path | None, dataset: str | None) -> Score:
    """`overrides` may change `evaluation`, the seed, or the env within its spaces. A `video` is of one more."""
    if video:
        render_without_a_screen()
    saved, before = trained.saved, (draft := trained.draft()).job()
    if any(re.match(r"\s*env([.=]|$)", text) for text in overrides) and before.evaluation and before.evaluation.env:
        # They are meant for the env that is played, and evaluation.env would be laid over them.
        played = changed(before.model_copy(update={"env": before.evaluated_env}), "evaluation", env=None)
        draft = replace(trained, saved=replace(saved, job=job_text(played))).draft()
    job = draft.override(overrides).job()
    trained.untrusted.refuse_any_in(job, FOR_ENVS)
    trained.require_same_policy(draft)
    with draft.locating():
        plan = scoring_plan(job.model_copy(update={"env": job.env.acting_as(before.env)}), saved)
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
