"""What the learner asks of an algorithm."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trouper.algorithms.batch import Batch
from trouper.algorithms.minibatch import Minibatch
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.maths.moments import weighted_moments
from trouper.networks.actor_critic import ActorCritic
from trouper.settings import Schedule
from trouper.spaces import MASK

Metrics = dict[str, Tensor]


@dataclass(frozen=True)
class Round:
    """Where the run stands. Schedules follow this, never the clock."""

    env_steps: int
    total_steps: int
    device: Device
    generator: torch.Generator  # Every learner draws the same numbers, and uses its own part of them.
    envs: range  # this learner's, among the round's
    all_envs: int

    def value(self, schedule: Schedule) -> float:
        return schedule.at(self.env_steps, self.total_steps)

    def scalar(self, schedule: Schedule) -> Tensor:
        return self.device.scalar(self.value(schedule))


class Update(NamedTuple):
    """The learner reads its tensors once the device has finished, and averages the metrics over the team."""

    gradient_steps: Tensor | int
    metrics: dict[str, Tensor | float]


Lesson = tuple[Tensor, Metrics]
"""From one minibatch: each sample's absolute error, which sets its priority, and metrics."""


class Algorithm(Protocol):
    """Built from its model, the job's `algorithm` section, and the learner's `Device` and `Team`.

    An update never reads a tensor's value on the host, unless the tensor is there already.
    """

    def state(self) -> State:
        """Everything but the model that later updates depend on."""

    def load(self, state: State) -> None: ...


class TrajectoryAlgorithm(Algorithm, Protocol):
    """Its model is an `ActorCritic`."""

    def update(self, batch: Batch, now: Round) -> Update:
        """Learns from this learner's envs of a round that has at least one valid step."""


class ReplayAlgorithm(Algorithm, Protocol):
    """Its model is an `ActingModel`."""

    noise_shape: tuple[int, int]  # of the standard normal numbers that each sample needs
    intervals: tuple[int, ...]  # of the work that not every update does

    def update(self, batch: Minibatch, noise: Tensor, lr: Tensor, update: int) -> Lesson:
        """Takes one gradient step, as one graph. `update` only tells which of the `intervals` divide it."""


def values_around_steps(batch: Batch, values: Tensor) -> tuple[Tensor, Tensor]:
    """From the values of `all_observations`, those before and after each step: two of [T, B]."""
    envs, cuts = batch.valid.shape[1], len(batch.cut_at)
    ordinary, at_cuts = values[: len(values) - cuts].view(-1, envs), values[len(values) - cuts :]
    return ordinary[:-1], batch.following(ordinary, at_cuts)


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
    log_probs, entropies = model.score(model.policy(for_policy[:count]), mask, batch.actions.flatten(0, 1))
    predictions = model.predict(for_critic)
    return Assessment(
        log_probs, entropies, predictions[:count], *values_around_steps(batch, model.to_values(predictions))
    )


def mean_metrics(steps: list[Metrics]) -> Metrics:
    """Averages each metric over the gradient steps that have it."""
    names = dict.fromkeys(name for step in steps for name in step)
    return {name: torch.stack([step[name] for step in steps if name in step]).mean() for name in names}


def explained_variance(values: Tensor, returns: Tensor, shares: Tensor, team: Team) -> Tensor:
    """1 for a critic that predicts every return, and 0 for one that does no better than their mean."""
    _, (spread, error) = weighted_moments(torch.stack([returns, returns - values], 1), shares, team)
    return torch.where(spread > 1e-12, 1 - error / spread, 0)


def approximate_kl(ratios: Tensor, log_ratios: Tensor) -> Tensor:
    """For each sample, an unbiased, non-negative estimate of KL(acting policy, learner's policy)."""
    return ratios - 1 - log_ratios
