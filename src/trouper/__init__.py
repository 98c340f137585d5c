"""Distributed reinforcement learning that gives the same weights on any number of actors."""

from typing import TYPE_CHECKING

from trouper.exports import exported_lazily

if TYPE_CHECKING:
    from trouper.accel.compiling import compiled
    from trouper.api.collector import Collector
    from trouper.api.evaluation import Score, evaluate
    from trouper.api.export import export
    from trouper.api.policy import Policy, load_policy
    from trouper.api.training import Result, resume, train
    from trouper.batches.joint import JointTransitions
    from trouper.batches.metrics import Metrics, mean_metrics
    from trouper.batches.rollout import Minibatch, Rollout
    from trouper.batches.rollout_buffer import RolloutBuffer
    from trouper.batches.symmetry import Symmetry
    from trouper.batches.transitions import Transitions
    from trouper.client.client import Client
    from trouper.devices.context import mean_over_learners, scheduled
    from trouper.errors import JobError, RunError
    from trouper.spec.job import Job

__all__ = [
    "Client",
    "Collector",
    "Job",
    "JobError",
    "JointTransitions",
    "Metrics",
    "Minibatch",
    "Policy",
    "Result",
    "Rollout",
    "RolloutBuffer",
    "RunError",
    "Score",
    "Symmetry",
    "Transitions",
    "compiled",
    "evaluate",
    "export",
    "load_policy",
    "mean_metrics",
    "mean_over_learners",
    "resume",
    "scheduled",
    "train",
]

__getattr__ = exported_lazily(
    __name__,
    {
        "accel.compiling": ["compiled"],
        "api.collector": ["Collector"],
        "api.evaluation": ["Score", "evaluate"],
        "api.export": ["export"],
        "api.policy": ["Policy", "load_policy"],
        "api.training": ["Result", "resume", "train"],
        "batches.joint": ["JointTransitions"],
        "batches.metrics": ["Metrics", "mean_metrics"],
        "batches.rollout": ["Minibatch", "Rollout"],
        "batches.symmetry": ["Symmetry"],
        "batches.rollout_buffer": ["RolloutBuffer"],
        "batches.transitions": ["Transitions"],
        "client.client": ["Client"],
        "devices.context": ["mean_over_learners", "scheduled"],
        "errors": ["JobError", "RunError"],
        "spec.job": ["Job"],
    },
)


def __dir__() -> list[str]:
    return __all__
