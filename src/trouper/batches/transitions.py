"""What an off-policy algorithm learns from: minibatches of transitions from a replay buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from trouper.arrays import mapped
from trouper.devices.context import current
from trouper.experience import MEMORY, RETURN_TO_GO, TIMESTEP
from trouper.networks.encoder import Inputs
from trouper.networks.memory import Windows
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
    observations: dict[str, Tensor]  # raw, for an algorithm that has a teacher, and otherwise none
    sequence_length: int = 1  # For a recurrent policy, the steps are sequences of this many, end to end.
    returns_to_go: Tensor | None = None  # in such sequences from a dataset: the sum of the episode's remaining rewards
    timesteps: Tensor | None = None  # and the number of its steps before this one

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
    extras: dict[str, Tensor] | None = None  # where each sample is a sequence


def importance_weights(priorities: Tensor, beta: float) -> Tensor:
    """Gives (size * probability) ** -beta for minibatches [..., N], over the largest of each minibatch.

    The size and the total priority cancel, so it doesn't matter which shard a sample came from.
    """
    return (priorities / priorities.amin(-1, keepdim=True)) ** -beta


def transitions(
    samples: Samples, model: Model, size: int, rows: range, beta: float, burn_in: int = 0, keeps_raw: bool = False
) -> Transitions:
    """Gives this learner's `rows` of each minibatch end to end, normalised with the model's statistics as they are."""
    own = slice(rows.start, rows.stop)
    weights = importance_weights(samples.priorities.view(-1, size), beta)[:, own].float().flatten()
    now, actions, rewards, discounts, later, _, extras = mapped(
        lambda x: x if x is None else x.unflatten(0, (len(x) // size, size))[:, own].flatten(0, 1), samples
    )
    actions, rewards = actions if actions.is_floating_point() else actions.long(), rewards / model.reward_divisor
    if not extras:
        inputs, next_inputs, raw = model.normalize(now), model.normalize(later), now if keeps_raw else {}
        return Transitions(inputs, actions, rewards, discounts, next_inputs, weights, rows, size, raw)

    length, now = rewards.shape[1], {name: values.flatten(0, 1) for name, values in now.items()}
    window, fresh = model.normalize(now), extras["fresh"]
    memory = extras.get(MEMORY, rewards.new_zeros(len(rewards), 0))
    starts = fresh.shape[1] * torch.arange(len(fresh), device=fresh.device)[:, None]

    def picked(picks: Tensor, reach: int) -> Inputs:
        return window.rows((starts + picks).flatten(), Windows(window.parts, memory, fresh, picks, burn_in, reach))

    return Transitions(
        inputs=picked(extras["picks"], burn_in + length),
        actions=actions.flatten(0, 1),
        rewards=rewards.flatten(),
        discounts=discounts.flatten(),
        next_inputs=picked(extras["next_picks"], fresh.shape[1]),
        weights=weights[:, None].expand(-1, length).flatten(),
        rows=range(rows.start * length, rows.stop * length),
        all_rows=size * length,
        observations={name: own[(starts + extras["picks"]).flatten()] for name, own in now.items()}
        if keeps_raw
        else {},
        sequence_length=length,
        returns_to_go=(extras[RETURN_TO_GO] / model.reward_divisor).flatten() if RETURN_TO_GO in extras else None,
        timesteps=extras[TIMESTEP].flatten() if TIMESTEP in extras else None,
    )
