"""What the learner asks of an algorithm."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.batch import Batch
from trouper.algorithms.settings import Schedule
from trouper.arrays import State


@dataclass(frozen=True)
class Round:
    """Where the run stands. Schedules follow this, never the clock."""

    env_steps: int
    total_steps: int
    generator: np.random.Generator

    def value(self, schedule: Schedule) -> float:
        return schedule.at(self.env_steps, self.total_steps)


@dataclass(frozen=True)
class Update:
    gradient_steps: int
    metrics: dict[str, float]


class Algorithm(Protocol):
    """Built from an `ActorCritic` and the job's `algorithm` section."""

    def update(self, batch: Batch, now: Round) -> Update:
        """Learns from one round, which has at least one valid step."""

    def state(self) -> State:
        """Everything but the model that later updates depend on."""

    def load(self, state: State) -> None: ...


def mean_metrics(steps: list[dict[str, Tensor]]) -> dict[str, float]:
    """Averages each metric over the gradient steps that have it."""
    names = steps[0] if steps else ()
    with torch.no_grad():
        return {name: torch.stack([s[name] for s in steps if name in s]).mean().item() for name in names}


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 for a critic that predicts every return, and 0 for one that does no better than their mean."""
    spread = returns.var(correction=0)
    return torch.where(spread > 1e-12, 1 - (returns - values).var(correction=0) / spread, 0)


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(acting policy, learner's policy)."""
    return (log_ratios.exp() - 1 - log_ratios).mean()
