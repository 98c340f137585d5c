"""What an on-policy algorithm learns from: a round's steps, and minibatches of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trouper.batches.sampler import sample_envs, sample_steps
from trouper.batches.trajectories import Trajectories
from trouper.devices.context import current, mean_over_learners
from trouper.devices.recording import Unread
from trouper.devices.tensors import LARGE_BYTES
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.encoder import Inputs
from trouper.networks.memory import Lockstep, Sequences, Unrolling
from trouper.networks.model import Model

_ROWS_AT_ONCE = 4096  # on a CPU, which bounds the memory of a wide critic's hidden layers
_PARTS = 8  # of a large round


class Evaluation(NamedTuple):
    """What the model makes of a rollout now. Each is [T, B], and has gradients."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor
    next_values: Tensor  # of the observation that the step led to, which at an episode's end is its final one


class Minibatch(SimpleNamespace):
    """N steps of a rollout. It also has the columns that were given to `Rollout.minibatches`, under their names."""

    inputs: Inputs
    actions: Tensor
    log_probs: Tensor  # under the weights that acted
    weights: Tensor  # [N]: each step's part in a mean, which is 0 where the step is not valid

    def mean(self, values: Tensor) -> Tensor:
        """Averages values [N] over the valid steps."""
        return _weighted_sum(values, self.weights)


@dataclass(eq=False)
class Rollout(Trajectories):
    """A round of T steps of B envs. Tensors are [T, B, ...]. docs/algorithms.md describes it.

    Attributes:
        observations: Raw, by name, with a last row that follows the last step.
        actions: As the policy drew them, before any shift, scaling or clipping.
        log_probs: Of those actions, under the weights that acted.
        valid: False for a step that only reset an env. Give it no weight.
    """

    model: Model
    reward_divisor: Tensor  # which the rewards have been divided by
    envs: range  # this learner's, among the round's
    all_envs: int
    weights: Tensor  # each step's part in a mean. Their sum, averaged over the learners, is 1.
    steps_before: Unread
    total_steps: int
    sequences: Unrolling | None = field(init=False)  # of `all_observations`, for a recurrent policy

    @staticmethod
    def from_steps(steps: Trajectories, model: Model, envs: range, all_envs: int) -> "Rollout":
        divisor, context = model.reward_divisor, current()
        scaled: dict[str, Any] = vars(steps) | {"rewards": steps.rewards / divisor}
        return Rollout(
            **scaled,
            model=model,
            reward_divisor=divisor,
            envs=envs,
            all_envs=all_envs,
            weights=_weights(steps.valid),
            steps_before=Unread(context.env_steps),
            total_steps=context.total_steps,
        )

    def __post_init__(self) -> None:
        self.sequences = self._sequences(None)

    @property
    def env_steps(self) -> int:
        """The number of env steps before this round."""
        return self.steps_before.read("env_steps")

    @property
    def inputs(self) -> Inputs:
        """The observations as networks take them, flattened to [T * B, ...]."""
        envs = torch.arange(len(self.memory), device=self.valid.device)
        return self._step_inputs()._replace(sequences=self._sequences(envs))

    @property
    def next_inputs(self) -> Inputs:
        """The same for `next_observations`. A recurrent core can't take them, but the encoder can."""
        return self.model.normalize({name: values.flatten(0, 1) for name, values in self.next_observations.items()})

    def mean(self, values: Tensor) -> Tensor:
        """Averages values [T, B] over the valid steps."""
        return _weighted_sum(values, self.weights)

    def standardize(self, values: Tensor) -> Tensor:
        """Gives values [T, B] a mean of 0 and a deviation of 1, over the valid steps of all the learners."""
        centred = values - mean_over_learners(self.mean(values))
        return centred / (mean_over_learners(self.mean(centred.square())).sqrt() + 1e-8)

    def explained_variance(self, values: Tensor, returns: Tensor) -> Tensor:
        """Gives 1 for a critic that predicts every return, and 0 for one that does no better than their mean."""
        spread, error = self._variance(returns), self._variance(returns - values.detach())
        return torch.where(spread > 1e-12, 1 - error / spread, 0)

    @torch.no_grad()
    def values(self) -> tuple[Tensor, Tensor]:
        """Gives the critic's values before and after each step, without gradients."""
        model = self._actor_critic()
        predictions = torch.cat([self._predictions(inputs) for inputs in self._all_inputs_in_parts()])
        return self._around_steps(model.denormalize_values(predictions))

    @torch.no_grad()
    def before_and_after(self, function: Callable[[Inputs], Tensor]) -> tuple[Tensor, Tensor]:
        """Gives a function of `Inputs` at the observations before and after each step, as `values` does the critic."""
        inputs = self._all_inputs()
        if (mask := inputs.mask) is not None:  # An env need not say what would have been legal after the end.
            inputs = inputs._replace(mask=mask | ~mask.any(1, keepdim=True))
        return self._around_steps(function(inputs))

    def evaluate(self) -> Evaluation:
        """Runs the model over the whole rollout. It handles masks and a recurrent policy's hidden state."""
        model, inputs, count = self._actor_critic(), self._all_inputs(), self.valid.numel()
        features = model.features(inputs)
        policy = model.to_distribution(model.policy(features[:count]), inputs.rows(slice(count)).mask)
        log_probs, entropies = policy.log_prob(self.actions.flatten(0, 1)), policy.entropy()
        values = self._around_steps(model.denormalize_values(model.predict_values(features, inputs)))
        return Evaluation(log_probs.reshape(self.valid.shape), entropies.reshape(self.valid.shape), *values)

    def minibatches(self, count: int, **columns: Tensor | Inputs) -> Iterator[Minibatch]:
        """Shuffles the steps into minibatches, which make one epoch. For a recurrent policy, each has whole envs.

        Args:
            columns: Further tensors [T, B, ...] for the minibatches to hold, or `next_inputs`.
        """
        (length, envs), place = self.valid.shape, self.valid.device
        self._require_enough(count, envs if self.model.memory else envs * length)
        given = {"actions": self.actions, "log_probs": self.log_probs, "weights": self.weights * count, **columns}
        flat = {name: self._flattened(name, column) for name, column in given.items()}
        inputs = None if self._is_large else self._step_inputs()
        if self.model.memory:
            steps = torch.arange(length, device=place)[:, None] * envs
            groups = sample_envs(self.envs, self.all_envs, count, place)
            chosen = [((steps + group).flatten(), self._sequences(group)) for group in groups]
        else:
            chosen = [(rows, None) for rows in sample_steps(self.envs, self.all_envs, length, count, place)]
        for rows, sequences in chosen:
            picked = {
                name: column.rows(rows) if isinstance(column, Inputs) else column.index_select(0, rows)
                for name, column in flat.items()
            }
            seen = (
                self._step_inputs(rows)._replace(sequences=sequences)
                if inputs is None
                else inputs.rows(rows, sequences)
            )
            yield Minibatch(inputs=seen, **picked)

    def split(self, count: int) -> Iterator["Rollout"]:
        """Gives rollouts of whole trajectories. The envs go to them in turn, so every learner has some of each."""
        self._require_enough(count, len(self.memory))
        for first in range(count):
            part = self.some_envs(first, len(self.memory), count)
            envs = len(part.memory)
            part = part if count == 1 else replace(part, envs=range(envs), all_envs=envs, weights=_weights(part.valid))
            yield part.padded(0) if self.valid.is_cpu and not isinstance(part.sequences, Sequences) else part

    @property
    def _is_large(self) -> bool:
        return sum(values.nbytes for values in self.observations.values()) > LARGE_BYTES

    def _step_inputs(self, rows: Tensor | None = None) -> Inputs:
        flat = {name: values[:-1].flatten(0, 1) for name, values in self.observations.items()}
        return self.model.normalize(
            flat if rows is None else {name: x.index_select(0, rows) for name, x in flat.items()}
        )

    def _predictions(self, inputs: Inputs) -> Tensor:
        model = self._actor_critic()
        features = model.features(inputs)
        size = _ROWS_AT_ONCE if features.is_cpu else len(features)
        parts = (slice(first, first + size) for first in range(0, len(features), size))
        return torch.cat([model.predict_values(features[own], inputs.rows(own)) for own in parts])

    def _all_inputs_in_parts(self) -> Iterator[Inputs]:
        if self.model.memory or not self._is_large:
            yield self._all_inputs()
            return
        size = math.ceil(self.valid.numel() / _PARTS)
        for rows in ({name: x.flatten(0, 1) for name, x in self.observations.items()}, self.final_observations):
            for first in range(0, len(next(iter(rows.values()))), size):
                yield self.model.normalize({name: values[first : first + size] for name, values in rows.items()})

    def _all_inputs(self) -> Inputs:
        return self.model.normalize(self.all_observations())._replace(sequences=self.sequences)

    def _actor_critic(self) -> ActorCritic:
        if not isinstance(self.model, ActorCritic):
            raise TypeError("this rollout's model has no critic, because its job's algorithm learns action values")
        return self.model

    def _around_steps(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From values for `all_observations`, gives those before and after each step."""
        ordinary, finals = values.split([len(values) - len(self.final_at), len(self.final_at)])
        ordinary = ordinary.unflatten(0, (-1, len(self.memory)))
        return ordinary[:-1], self.following(ordinary, finals)

    def _sequences(self, envs: Tensor | None) -> Unrolling | None:
        """Describes the rows of `all_observations`, or else these envs' T steps, to a recurrent core."""
        if not (core := self.model.memory):
            return None
        cleared = self.terminated | self.truncated | ~self.valid
        fresh, memory, final_at = torch.cat([torch.zeros_like(cleared[:1]), cleared]), self.memory, self.final_at
        if envs is not None:
            fresh, memory, final_at = fresh[:-1].index_select(1, envs), memory.index_select(0, envs), final_at[:0]
        if fresh.is_cpu and core.can_unroll:
            return Sequences(fresh.numpy(), memory, final_at.numpy())
        return Lockstep(fresh, memory, final_at)

    def _variance(self, values: Tensor) -> Tensor:
        return mean_over_learners(self.mean((values - mean_over_learners(self.mean(values))).square()))

    def _flattened(self, name: str, column: Tensor | Inputs) -> Tensor | Inputs:
        if isinstance(column, Inputs):
            return column
        if not isinstance(column, Tensor) or column.shape[:2] != self.valid.shape:
            given = tuple(column.shape) if isinstance(column, Tensor) else type(column).__name__
            raise ValueError(
                f"the column {name} must be a tensor whose shape begins {tuple(self.valid.shape)}, not {given}"
            )
        return column.detach().flatten(0, 1)

    def _require_enough(self, count: int, available: int) -> None:
        if not 1 <= count <= available:
            raise ValueError(
                f"this rollout can be split into 1 to {available} parts, not {count}; enlarge the job's rollout"
            )


def _weights(valid: Tensor) -> Tensor:
    ones = valid.float()
    return ones / mean_over_learners(ones.sum()).clamp(min=1 / current().team.size)


def _weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    if values.shape != weights.shape:
        raise ValueError(f"mean() takes one number for each step, {tuple(weights.shape)}, not {tuple(values.shape)}")
    return (values * weights).sum()
