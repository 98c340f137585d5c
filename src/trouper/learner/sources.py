"""A learner's source of data, which turns a round's fragments into calls of the algorithm's `update`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.configs.base import AlgorithmConfig
from trouper.arrays import State
from trouper.batches.metrics import Metrics
from trouper.batches.rollout import Rollout
from trouper.devices.context import current
from trouper.errors import JobError
from trouper.experience import ReplayReport
from trouper.learner.average_policy import DistilledAverage
from trouper.learner.intake import Portion
from trouper.learner.models import AnyModel, fit_observations, policies_of
from trouper.learner.rnd import Rnd
from trouper.networks.model import Model
from trouper.networks.policy_model import PolicyModel
from trouper.replay.messages import Feedback, FromReplay

_RESERVED = (
    *("endings", "successes", "env_steps", "seconds"),
    *("episodes", "episode_return", "episode_length", "steps_per_second"),
)

UpdateMethod = Callable[[Any], Any]


class Update(NamedTuple):
    """The learner reads its tensors once the device has finished, and averages the metrics over the learners."""

    gradient_steps: Tensor | float
    metrics: Metrics
    replay_size: Tensor | int = 0  # of one on the device


class Source(ABC):
    leaves: Collection[str] | None = None  # of the observations that it needs on the device, if not all
    weight: float | None = None  # this learner's part in a mean over the learners, if the parts aren't equal
    rnd: Rnd | None = None  # whose bonuses it adds to the rewards
    average: DistilledAverage | None = None  # which learns from each rollout

    @abstractmethod
    def learn(
        self, model: AnyModel, update: UpdateMethod, portion: Portion, new_steps: int, given: Sequence[FromReplay]
    ) -> Update:
        """Fits the model's normalisers to this learner's `portion` of a round, and makes the updates that are due."""

    def feedback(self) -> Feedback | None:
        """Gives the last round's priorities for the replay service, if there are any."""
        return None

    def report(self, update: Update) -> ReplayReport | None:
        """Describes a replay buffer that the learner holds itself."""
        return None

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def load(self, state: State) -> None: ...


class RolloutSource(Source):
    """Gives an on-policy algorithm each round's own steps."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config

    def learn(
        self, model: AnyModel, update: UpdateMethod, portion: Portion, new_steps: int, given: Sequence[FromReplay]
    ) -> Update:
        assert isinstance(model, Model)
        steps, metrics = portion.steps(), Metrics()
        model.fit_rewards(steps.running_returns, steps.valid)
        rollout = Rollout.from_steps(steps, model, portion.envs, portion.all_envs)
        if self.rnd:
            reached, valid = rollout.next_inputs, (rollout.valid & ~rollout.terminated).flatten()
            rollout.rewards = rollout.rewards + self.rnd.bonuses(reached, valid).view_as(rollout.rewards)
            metrics = self.rnd.learn(reached, valid)
        metrics |= checked_metrics(update(rollout))
        if self.average:
            metrics |= self.average.learn(rollout)
        explore_as_scheduled(model, self._config, current().env_steps, current().total_steps)
        # Only now, so that the update saw observations exactly as the actors of this version did.
        fit_observations(model, steps)
        return Update(metrics.pop("updates", 1), metrics)

    def state(self) -> State:
        return {}

    def load(self, state: State) -> None:
        """It has no state."""


def explore_as_scheduled(model: AnyModel, config: AlgorithmConfig, env_steps: int, total_steps: int) -> None:
    """Until it is first called, a `PolicyModel`'s actions are uniformly random."""
    for policy in policies_of(model).values():
        if isinstance(policy, PolicyModel):
            policy.explore(*(schedule.at(env_steps, total_steps) for schedule in config.exploration()))


def checked_metrics(given: Any, vectors: Collection[str] = ()) -> Metrics:
    """Takes what an algorithm's `update` gave. Each value must be one number, but for those named in `vectors`."""
    given = {} if given is None else given
    if not isinstance(given, Mapping) or given.keys() & _RESERVED:
        raise JobError(f"update() must return a dict of numbers, named other than {', '.join(_RESERVED)}")
    metrics: Metrics = {}
    for name, value in given.items():
        if name in vectors:
            metrics[name] = torch.as_tensor(value).detach()
        elif isinstance(value, Tensor) and value.numel() == 1:
            metrics[str(name)] = value.detach().reshape(()) if value.dim() or value.requires_grad else value
        elif not isinstance(value, Tensor | str | None) and np.size(value) == 1:
            metrics[str(name)] = float(np.asarray(value).item())
        else:
            raise JobError(
                f"update() must return one number for each metric, and its {name!r:.40} is not; take its mean"
            )
    return metrics
