"""Refusing a metric that a run will never have."""

from trouper.callbacks.run import Run
from trouper.hints import suggest


def require_evaluation(run: Run, metric: str) -> None:
    if metric.startswith("eval_") and not run.job.evaluation:
        raise ValueError(f"the metric {metric} needs the job's `evaluation`; turn that on")


def unknown_metric(run: Run, metric: str) -> ValueError:
    hint = suggest(metric, run.metrics) or "."
    return ValueError(f"the run has no metric {metric!r}{hint} It has: {', '.join(run.metrics)}")
