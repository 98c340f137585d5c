"""Action-value networks for SAC and TD3, and the slow copies that bootstrapping reads."""

import copy

import torch
from torch import Tensor

from trouper.actions import Choices
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.off_policy import OffPolicySettings, SacSettings, Td3Settings
from trouper.arrays import State
from trouper.networks.encoder import Encoder
from trouper.networks.mlp import Mlp
from trouper.networks.model import ActingModel
from trouper.networks.tower import Tower


class Target:
    """A copy of a network, which moves `tau` of the way to it every `target_interval` updates."""

    def __init__(self, online: Tower, settings: OffPolicySettings) -> None:
        self.network = copy.deepcopy(online).requires_grad_(False)
        self._own, self._online, self._settings = list(self.network.parameters()), list(online.parameters()), settings

    @torch.no_grad()
    def follow(self, update: int) -> None:
        """Call it after each update, which are numbered from 1."""
        if update % self._settings.target_interval == 0:
            torch._foreach_lerp_(list[Tensor](self._own), list[Tensor](self._online), self._settings.tau)

    def state(self) -> State:
        return self.network.state()

    def load(self, state: State) -> None:
        self.network.load(state)


class Critics:
    """Several critics as one batched network. With Discrete actions, each has an output for every action."""

    def __init__(self, model: ActingModel, settings: SacSettings | Td3Settings) -> None:
        spaces, network = model.spaces, model.blueprint.network
        self._discrete = isinstance(spaces.action, Choices)
        inputs, outputs = (0, spaces.action.size) if self._discrete else (spaces.action.size, 1)
        encoder = Encoder(spaces.inputs, model.blueprint)  # their own, which sees what the policy doesn't too
        sizes = (encoder.width + inputs, *network.hidden, outputs)
        self.online = Tower(
            encoder, Mlp(sizes, network.activation, members=settings.critics, layer_norm=settings.layer_norm)
        )
        self.target = Target(self.online, settings)
        self.size = sum(parameter.numel() for parameter in self.online.parameters())
        self._optimiser = FlatAdam(self.online, settings.max_grad_norm, epsilon=1e-8)

    def differentiate(self, batch: Minibatch, next_values: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Sets the gradients of the squared errors. Gives each sample's absolute error, and metrics."""
        if self._discrete:
            outputs = self.online(batch.inputs)
            values = outputs.gather(2, batch.actions.expand(len(outputs), -1)[..., None])[..., 0]
        else:
            values = self.online(batch.inputs, batch.actions)[..., 0]
        errors = values - torch.addcmul(batch.rewards, batch.discounts, next_values)
        loss = errors.square().mean(0) @ batch.shares
        self._optimiser.differentiate(loss)
        return errors.detach().abs().mean(0), {"value_loss": loss.detach(), "q_value": values.detach().mean()}

    def step(self, lr: float, update: int) -> dict[str, Tensor]:
        norm = self._optimiser.step(lr)
        self.target.follow(update)
        return {"grad_norm": norm}

    def state(self) -> State:
        return {"online": self.online.state(), "target": self.target.state(), "optimiser": self._optimiser.state()}

    def load(self, state: State) -> None:
        self.online.load(state["online"])
        self.target.load(state["target"])
        self._optimiser.load(state["optimiser"])
