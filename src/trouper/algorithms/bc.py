"""Behaviour cloning: the policy learns to take the dataset's actions."""

import torch
from torch import Tensor

from trouper.algorithms.base import Lesson
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.offline import ImitationSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.networks import distributions
from trouper.networks.model import ActingModel
from trouper.networks.settings import LOG_STD_RANGE

_LEAST_LOG_STD = -5.0  # A deterministic expert would otherwise drive it down for ever.


def imitation_losses(model: ActingModel, batch: Minibatch) -> Tensor:
    """Each sample's cross-entropy for choices, and its squared error for continuous dimensions."""
    outputs, head, actions = model.policy(model.encoder(batch.inputs)), model.head, batch.actions
    if head.kind == "categorical":
        return -distributions.categorical(outputs, batch.mask, actions)[0]
    if head.kind == "squashed":
        means, log_stds = outputs.chunk(2, 1)
        return _regression(means.tanh(), log_stds, actions)
    options, choices = sum(head.sizes), len(head.sizes)
    losses = -distributions.mixed(outputs[:, :options], batch.mask, model.table, None, actions)[0] if choices else 0
    if model.log_std is None:
        return torch.as_tensor(losses)
    return losses + _regression(outputs[:, options:], model.log_std, actions[:, choices:])


def _regression(means: Tensor, log_stds: Tensor, actions: Tensor) -> Tensor:
    """The deviations learn the size of the errors, to explore with later, and have no say in the means.

    A Gaussian's likelihood would give up on the states where it errs, and through tanh, an action at a bound has none.
    """
    squares, log_stds = (means - actions).square(), log_stds.clamp(max=LOG_STD_RANGE[1])
    variances = (2 * log_stds).exp()
    surprises = 0.5 * (squares.detach() + torch.e ** (2 * _LEAST_LOG_STD)) / variances + log_stds
    scale = variances.detach().clamp(max=1)  # to that of the squares, since both share the hidden layers
    return torch.sum(squares + scale * (surprises - surprises.detach()), 1)


class Bc:
    def __init__(self, model: ActingModel, settings: ImitationSettings, device: Device, team: Team) -> None:
        self._model, self._optimiser = model, FlatAdam(model, settings.max_grad_norm, team, epsilon=1e-8)
        self.noise_shape, self.intervals = (0, 0), (1,)

    def update(self, batch: Minibatch, noise: Tensor, lr: Tensor, update: int) -> Lesson:
        losses = imitation_losses(self._model, batch)
        self._optimiser.differentiate(loss := losses @ batch.shares)
        return losses.detach(), {"policy_loss": loss.detach(), "policy_grad_norm": self._optimiser.step(lr)}

    def state(self) -> State:
        return {"optimiser": self._optimiser.state()}

    def load(self, state: State) -> None:
        self._optimiser.load(state["optimiser"])
