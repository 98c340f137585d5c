"""Distributed reinforcement learning that gives the same weights on any number of actors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trouper.algorithms.own import Rollout
    from trouper.api.policy import Policy, load_policy
    from trouper.api.training import Result, resume, train
    from trouper.client.client import Client
    from trouper.errors import JobError, RunError
    from trouper.spec.job import Job

__all__ = ["Client", "Job", "JobError", "Policy", "Result", "Rollout", "RunError", "load_policy", "resume", "train"]

# Exports load on first use, so that `trouper --help` and each worker import only what they need.
_HOMES = {
    "Client": "client.client",
    "Job": "spec.job",
    "JobError": "errors",
    "Policy": "api.policy",
    "Result": "api.training",
    "Rollout": "algorithms.own",
    "RunError": "errors",
    "load_policy": "api.policy",
    "resume": "api.training",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trouper' has no attribute {name!r}")
    return getattr(import_module(f"trouper.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
