"""Stopping a run that no longer improves."""

from typing import Any, Literal

from pydantic import validate_call

from trouper.callbacks.metrics import require_evaluation, unknown_metric
from trouper.callbacks.run import Run
from trouper.experience import RECENT_EPISODES
from trouper.settings import Count, NonNegative, Whole


class StopOnPlateau:
    """Stops the run, with the reason `plateau`, once a metric has not improved for `patience_steps` env steps.

    Args:
        metric: One of the run's. By default it is `eval_return`, or `episode_return` in a job with no evaluation.
        min_delta: By how much a value must beat the best so far to count as an improvement.
        goal: Whether a higher or a lower value is better.
        warmup_steps: The env steps before which it ignores the metric.
    """

    @validate_call
    def __init__(
        self,
        patience_steps: Count,
        metric: str | None = None,
        min_delta: NonNegative = 0.0,
        goal: Literal["max", "min"] = "max",
        warmup_steps: Whole = 0,
    ) -> None:
        self.patience_steps, self.metric, self.min_delta = patience_steps, metric, min_delta
        self.goal, self.warmup_steps = goal, warmup_steps
        self.best: float | None = None
        self.best_step = 0

    def on_start(self, run: Run) -> None:
        require_evaluation(run, self._metric(run))
        self.best, self.best_step = None, 0

    def on_round(self, run: Run) -> None:
        # A mean of the first few episodes may be high by chance, and would then stand as the best.
        if self._metric(run) != "episode_return" or run.episodes >= RECENT_EPISODES:
            self._judge(run)
        if not run.job.evaluation:
            self._require_metric(run)

    def on_evaluation(self, run: Run) -> None:
        if self._metric(run) != "episode_return":
            self._judge(run)
        self._require_metric(run)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_step": self.best_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.best_step = state["best"], state["best_step"]

    def _metric(self, run: Run) -> str:
        return self.metric or ("eval_return" if run.job.evaluation else "episode_return")

    def _judge(self, run: Run) -> None:
        value, sign = run.metrics.get(self._metric(run)), 1 if self.goal == "max" else -1
        if value is None or run.env_steps < self.warmup_steps:
            return
        if self.best is None or sign * (value - self.best) > self.min_delta:
            self.best, self.best_step = value, run.env_steps
        elif run.env_steps - self.best_step >= self.patience_steps:
            run.stop("plateau")

    def _require_metric(self, run: Run) -> None:
        """Losses come only with the first update, and `success_rate` with the first episode."""
        metric, metrics = self._metric(run), run.metrics
        is_overdue = run.env_steps > self.warmup_steps + self.patience_steps and metrics["updates"] and run.episodes
        if is_overdue and self.best is None and metric not in metrics:
            raise unknown_metric(run, metric)
