"""What an off-policy algorithm learns from: minibatches of transitions from a replay buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from trouper.arrays import mapped
from trouper.devices.context import current
from trouper.networks.encoder import Inputs
from trouper.networks.model import Model


class Transitions(NamedTuple):
    """N steps, each with where its episode stood up to `replay.n_step` steps later. Tensors are [N, ...]."""

    inputs: Inputs
    actions: Tensor
    rewards: Tensor  # the discounted sum over those steps
    discounts: Tensor  # of the next observation's value: a power of gamma, or 0 after a termination
    next_inputs: Inputs  # At an episode's end, they are of its final observation.
    weights: Tensor  # the importance weights of prioritised replay, and otherwise ones
    rows: range  # this learner's, among the whole minibatch's
    all_rows: int

    def mean(self, losses: Tensor) -> Tensor:
        """Averages losses [N], each by its importance weight."""
        if losses.shape != self.weights.shape:
            raise ValueError(
                f"mean takes one loss for each transition, as [{len(self.weights)}], not {list(losses.shape)}"
            )
        return (self.weights * losses).mean()

    def every(self, updates: int) -> bool:
        """Whether this update's number is a multiple of `updates`. The first is number 1."""
        return current().every(updates)

    def randn(self, *shape: int) -> Tensor:
        """Draws standard normal numbers [N, *shape], which are the same for any number of learners."""
        return torch.randn(self.all_rows, *shape, device=self.rewards.device)[self.rows.start : self.rows.stop]


class Samples(NamedTuple):
    """Whole minibatches end to end, as a replay buffer stores them: with raw observations and rewards."""

    observations: dict[str, Tensor]
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_observations: dict[str, Tensor]
    priorities: Tensor


def importance_weights(priorities: Tensor, beta: float) -> Tensor:
    """Gives (size * probability) ** -beta for minibatches [..., N], over the largest of each minibatch.

    The size and the total priority cancel, so it doesn't matter which shard a sample came from.
    """
    return (priorities / priorities.amin(-1, keepdim=True)) ** -beta


def transitions(samples: Samples, model: Model, size: int, rows: range, beta: float) -> Transitions:
    """Gives this learner's `rows` of each minibatch end to end, normalised with the model's statistics as they are."""
    own = slice(rows.start, rows.stop)
    weights = importance_weights(samples.priorities.view(-1, size), beta)[:, own].float().flatten()
    now, actions, rewards, discounts, later, _ = mapped(
        lambda x: x.unflatten(0, (-1, size))[:, own].flatten(0, 1), samples
    )
    inputs, next_inputs, rewards = model.normalize(now), model.normalize(later), rewards / model.reward_divisor
    actions = actions if actions.is_floating_point() else actions.long()
    return Transitions(inputs, actions, rewards, discounts, next_inputs, weights, rows, size)


def some_minibatches(batches: Transitions, first: int, count: int) -> Transitions:
    """Takes some of the minibatches that `transitions` gave."""
    part = slice(first * len(batches.rows), (first + count) * len(batches.rows))
    columns = batches.actions[part], batches.rewards[part], batches.discounts[part]
    inputs, next_inputs = batches.inputs.rows(part), batches.next_inputs.rows(part)
    return Transitions(inputs, *columns, next_inputs, batches.weights[part], batches.rows, batches.all_rows)
