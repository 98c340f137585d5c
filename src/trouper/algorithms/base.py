"""What the learner asks of an algorithm."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.batch import Batch
from trouper.algorithms.minibatch import Minibatch
from trouper.arrays import State
from trouper.maths.moments import weighted_moments
from trouper.networks.actor_critic import ActorCritic
from trouper.settings import Schedule
from trouper.spaces import MASK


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


def values_around_steps(batch: Batch, values: Tensor) -> tuple[Tensor, Tensor]:
    """From the values of `all_observations`, those before and after each step: two of [T, B]."""
    envs, cuts = batch.valid.shape[1], len(batch.cut_at)
    ordinary, at_cuts = values[: len(values) - cuts].view(-1, envs), values[len(values) - cuts :]
    return ordinary[:-1], ordinary[1:].index_put(batch.cut_at.unbind(1), at_cuts) if cuts else ordinary[1:]


class Assessment(NamedTuple):
    log_probs: Tensor  # [T * B], like the next two
    entropies: Tensor
    predictions: Tensor
    values: Tensor  # [T, B], like the next
    next_values: Tensor


def assess(model: ActorCritic, batch: Batch) -> Assessment:
    """One pass of the model over whole trajectories."""
    count, observations = batch.valid.numel(), batch.all_observations()
    for_policy, for_critic = model.features(model.encode(observations), batch.sequences())
    mask = observations[MASK][:count] if MASK in observations else None
    log_probs, entropies = model.score(for_policy[:count], mask, batch.actions.flatten(0, 1))
    predictions = model.predict(for_critic)
    return Assessment(
        log_probs, entropies, predictions[:count], *values_around_steps(batch, model.to_values(predictions))
    )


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
