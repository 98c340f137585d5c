"""A run's periodic evaluations."""

import logging

from trouper.rollout.evaluation import describe_unfinished
from trouper.spec.job import EvaluationSettings
from trouper.storage.run_folder import RunFolder
from trouper.training.counters import Counters
from trouper.training.plan import Plan
from trouper.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder, self._has_warned_of_cuts = plan, folder, False

    def evaluate(self, workers: WorkerGroup, settings: EvaluationSettings, counters: Counters) -> dict[str, float]:
        """Gives the metrics, and notes in the `counters` whether these weights are the best so far."""
        score = workers.evaluate(self._plan.trial(settings))
        merit = -score.details["exploitability"] if "exploitability" in score.details else score.mean_return
        if counters.best_return is None or counters.best_protocol != settings.protocol or merit >= counters.best_return:
            counters.best_return, counters.best_step = merit, counters.env_steps
            counters.best_protocol = settings.protocol
        counters.eval_return = score.mean_return
        if score.unfinished and not self._has_warned_of_cuts:
            self._has_warned_of_cuts = True
            log.warning(describe_unfinished(score, settings.max_length))
        self._folder.add_event("evaluated", env_steps=counters.env_steps, **score.as_dict())
        details = {name if name == "exploitability" else f"eval_{name}": value for name, value in score.details.items()}
        unfinished = {"eval_unfinished": score.unfinished} if score.unfinished else {}
        return {"eval_return": score.mean_return, "eval_length": score.mean_length, **unfinished, **details}
