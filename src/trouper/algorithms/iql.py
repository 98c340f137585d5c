"""Implicit Q-learning (Kostrikov et al., 2021, arXiv:2110.06169). It never asks for the value of an unseen action."""

import torch
from torch import Tensor

from trouper.algorithms.base import Lesson
from trouper.algorithms.bc import Bc
from trouper.algorithms.critics import Critics, backpropagate
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.offline import IqlSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.networks.encoder import Encoder
from trouper.networks.model import ActingModel
from trouper.networks.tower import Tower


def expectile_weights(advantages: Tensor, expectile: float) -> Tensor:
    """Of the squared errors. Above 0.5, their minimum leans towards the best of the dataset's actions."""
    return torch.where(advantages > 0, expectile, 1 - expectile)


class Iql:
    def __init__(self, model: ActingModel, settings: IqlSettings, device: Device, team: Team) -> None:
        self._settings, self._policy = settings, Bc(model, settings, device, team)
        self._critics = Critics(model, settings, device, team)
        encoder = Encoder(model.spaces.inputs, model.blueprint)
        self._value = Tower(encoder, model.new_mlp(encoder.width, 1, layer_norm=settings.layer_norm)).to(device.place)
        self._optimiser = FlatAdam(self._value, settings.max_grad_norm, team, epsilon=1e-8)
        self.noise_shape, self.intervals = (0, 0), (settings.target_interval,)

    def update(self, batch: Minibatch, noise: Tensor, lr: Tensor, update: int) -> Lesson:
        """All three gradients are taken at the same parameters."""
        settings, critics = self._settings, self._critics
        with torch.no_grad():
            next_values, trace = self._value(batch.next_inputs)[:, 0], self._value.run(batch.inputs, learning=True)
            advantages = critics.targets_of(batch).amin(0) - trace.outputs[:, 0]
            slopes = expectile_weights(advantages, settings.expectile) * batch.shares * advantages
            backpropagate(self._value, trace, -2 * slopes[:, None], self._optimiser)
            self._optimiser.step(lr)
            errors, metrics = critics.differentiate(batch, critics.run(batch), next_values)
            metrics |= critics.step(lr, update) | {"expectile_loss": slopes @ advantages}
            weights = (settings.advantage_scale * advantages).exp().clamp(max=settings.max_weight)
        _, of_policy = self._policy.update(batch._replace(shares=batch.shares * weights), noise, lr, update)
        return errors, metrics | of_policy | {"advantage_weight": weights.mean()}

    def state(self) -> State:
        value = {"network": self._value.state(), "optimiser": self._optimiser.state()}
        return self._policy.state() | {"critics": self._critics.state(), "value": value}

    def load(self, state: State) -> None:
        self._policy.load(state)
        self._critics.load(state["critics"])
        self._value.load(state["value"]["network"])
        self._optimiser.load(state["value"]["optimiser"])
