"""Action-value networks for SAC, TD3 and IQL, and the slow copies that bootstrapping reads."""

import copy

import torch
from torch import Tensor

from trouper.actions import Choices
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.off_policy import BootstrapSettings, SacSettings, Td3Settings
from trouper.algorithms.settings.offline import IqlSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.maths.fusion import ALL, SUM, fused
from trouper.networks.encoder import Encoder
from trouper.networks.model import ActingModel
from trouper.networks.tower import Tower, Trace


def backpropagate(tower: Tower, trace: Trace, gradient: Tensor, optimiser: FlatAdam) -> None:
    """Sets the gradients of a tower's parameters from that of its outputs. Only an encoder needs autograd."""
    into, features = optimiser.gradients(tower.mlp.in_order), trace.features
    of_features = trace.mlp.backward(gradient, into, slice(features.shape[1]) if features.requires_grad else None)
    if features.requires_grad:
        optimiser.differentiate(features, tower.encoder_parameters, of_features)


@fused((1, 0, 0, 0, 0, ALL), (1, 0, SUM, SUM))
def _errors(
    values: Tensor, rewards: Tensor, discounts: Tensor, next_values: Tensor, shares: Tensor, even_share: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of values [critics, N, 1]: the loss's gradient, each sample's absolute error, the loss, and their mean."""
    errors, each = values[..., 0] - (rewards + discounts * next_values), 1 / values.shape[0]
    weighted = errors * (shares * each)
    sums = errors.abs().sum(0) * each, (weighted * errors).sum(0), values[..., 0].sum(0) * (each * even_share)
    return 2 * weighted[..., None], *sums


class Target:
    """A copy of a network, which moves `tau` of the way to it every `target_interval` updates."""

    def __init__(self, online: Tower, settings: BootstrapSettings) -> None:
        self.network = copy.deepcopy(online).requires_grad_(False)
        self._own, self._online, self._settings = list(self.network.parameters()), list(online.parameters()), settings

    @torch.no_grad()
    def follow(self, update: int) -> None:
        """Call it after each update."""
        if update % self._settings.target_interval == 0:
            torch._foreach_lerp_(list[Tensor](self._own), list[Tensor](self._online), self._settings.tau)

    def state(self) -> State:
        return self.network.state()

    def load(self, state: State) -> None:
        self.network.load(state)


class Critics:
    """Several critics as one batched network. With Discrete actions, each has an output for every action."""

    def __init__(
        self, model: ActingModel, settings: SacSettings | Td3Settings | IqlSettings, device: Device, team: Team
    ) -> None:
        spaces = model.spaces
        self._discrete, self._sizes = isinstance(spaces.action, Choices), spaces.action.sizes
        inputs, outputs = (0, spaces.action.size) if self._discrete else (spaces.action.size, 1)
        encoder = Encoder(spaces.inputs, model.blueprint)  # their own, which sees what the policy doesn't too
        mlp = model.new_mlp(encoder.width + inputs, outputs, members=settings.critics, layer_norm=settings.layer_norm)
        self.online = Tower(encoder.to(device.place), mlp.to(device.place))
        self.target = Target(self.online, settings)
        self.size = sum(parameter.numel() for parameter in self.online.parameters())
        self._optimiser = FlatAdam(self.online, settings.max_grad_norm, team, epsilon=1e-8)

    def run(self, batch: Minibatch) -> Trace:
        return self.online.run(batch.inputs, self._inputs(batch.actions), learning=True)

    def targets_of(self, batch: Minibatch) -> Tensor:
        """The slow copies' values [critics, N] of the actions that were taken."""
        outputs = self.target.network.forward(batch.inputs, self._inputs(batch.actions))
        return (outputs.gather(2, _taken(outputs, batch)) if self._discrete else outputs)[..., 0]

    def differentiate(self, batch: Minibatch, trace: Trace, next_values: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Sets the gradients of the squared errors. Gives each sample's absolute error, and metrics."""
        outputs = trace.outputs
        taken = _taken(outputs, batch) if self._discrete else None
        values = outputs if taken is None else outputs.gather(2, taken)
        gradient, errors, loss, mean = _errors(
            values, batch.rewards, batch.discounts, next_values, batch.shares, 1 / values.shape[1]
        )
        if taken is not None:
            gradient = torch.zeros_like(outputs).scatter_(2, taken, gradient)
        backpropagate(self.online, trace, gradient, self._optimiser)
        return errors, {"value_loss": loss, "q_value": mean}

    def step(self, lr: Tensor, update: int) -> dict[str, Tensor]:
        norm = self._optimiser.step(lr)
        self.target.follow(update)
        return {"grad_norm": norm}

    def state(self) -> State:
        return {"online": self.online.state(), "target": self.target.state(), "optimiser": self._optimiser.state()}

    def load(self, state: State) -> None:
        self.online.load(state["online"])
        self.target.load(state["target"])
        self._optimiser.load(state["optimiser"])

    def _inputs(self, actions: Tensor) -> Tensor | None:
        """Any choices among several are one-hot."""
        if self._discrete or not self._sizes:
            return None if self._discrete else actions
        ones = [actions[:, i, None] == torch.arange(size, device=actions.device) for i, size in enumerate(self._sizes)]
        return torch.cat([*ones, actions[:, len(ones) :]], 1)


def _taken(outputs: Tensor, batch: Minibatch) -> Tensor:
    return batch.actions.expand(outputs.shape[0], -1)[..., None]
