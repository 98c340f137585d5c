"""What the learner asks of an algorithm."""

from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.batch import Batch
from trouper.algorithms.minibatch import Minibatch
from trouper.arrays import State
from trouper.maths.moments import weighted_moments
from trouper.networks.actor_critic import ActorCritic
from trouper.settings import Schedule


@dataclass(frozen=True)
class Round:
    """Where the run stands. Schedules follow this, never the clock."""

    env_steps: int
    total_steps: int
    generator: np.random.Generator

    def value(self, schedule: Schedule) -> float:
        return schedule.at(self.env_steps, self.total_steps)

    def normal(self, *shape: int) -> Tensor:
        return torch.tensor(self.generator.standard_normal(shape, np.float32))


@dataclass(frozen=True)
class Update:
    gradient_steps: int
    metrics: dict[str, float]


Lesson = tuple[Tensor, dict[str, Tensor]]
"""From one minibatch: each sample's absolute error, which sets its priority, and metrics."""


class Algorithm(Protocol):
    """Built from its model and the job's `algorithm` section."""

    def state(self) -> State:
        """Everything but the model that later updates depend on."""

    def load(self, state: State) -> None: ...


class TrajectoryAlgorithm(Algorithm, Protocol):
    """Its model is an `ActorCritic`."""

    def update(self, batch: Batch, now: Round) -> Update:
        """Learns from one round, which has at least one valid step."""


class ReplayAlgorithm(Algorithm, Protocol):
    """Its model is an `ActingModel`."""

    def update(self, batch: Minibatch, now: Round, update: int) -> Lesson:
        """Takes one gradient step. `update` counts them, from 1."""


def values_around_steps(model: ActorCritic, batch: Batch, predictions: Tensor) -> tuple[Tensor, Tensor]:
    """From the predictions for `flat_observations`, the values before and after each step: two of [T, B]."""
    values = model.to_values(predictions).view(-1, batch.valid.shape[1])
    if not len(batch.cut_at):
        return values[:-1], values[1:]
    at_cuts = model.to_values(model.predict(model.encode(batch.cut_observations)))
    return values[:-1], values[1:].index_put(batch.cut_at.unbind(1), at_cuts)


def mean_metrics(steps: list[dict[str, Tensor]]) -> dict[str, float]:
    """Averages each metric over the gradient steps that have it."""
    names = dict.fromkeys(name for step in steps for name in step)
    return {name: fmean(step[name].item() for step in steps if name in step) for name in names}


def explained_variance(values: Tensor, returns: Tensor, shares: Tensor) -> Tensor:
    """1 for a critic that predicts every return, and 0 for one that does no better than their mean."""
    _, (spread, error) = weighted_moments(torch.stack([returns, returns - values], 1), shares)
    return torch.where(spread > 1e-12, 1 - error / spread, 0)


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """For each sample, an unbiased, non-negative estimate of KL(acting policy, learner's policy)."""
    return log_ratios.exp() - 1 - log_ratios
