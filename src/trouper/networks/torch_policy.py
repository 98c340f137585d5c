"""Acting with the learner's own modules, for what NumPy can't do or does slowly."""

import torch
from torch import Tensor

from trouper.arrays import Array, Tree, mapped
from trouper.devices.base import Device
from trouper.networks.acting import ActingPolicy
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.blueprint import Blueprint
from trouper.networks.model import ActingModel, Model
from trouper.randomness import GlobalGenerators
from trouper.weights import Weights


def new_model(blueprint: Blueprint) -> Model:
    return ActingModel(blueprint) if blueprint.head.from_replay else ActorCritic(blueprint)


class TorchPolicy(ActingPolicy):
    def __init__(self, blueprint: Blueprint, weights: Weights, device: Device) -> None:
        with GlobalGenerators(0, "acting").active():  # so that the caller's generators stay as they are
            self.model = new_model(blueprint).requires_grad_(False).to(device.place)
        self._device, memory = device, self.model.memory
        super().__init__(blueprint.head, blueprint.normalize, weights, memory.width if memory else 0)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.model.take(self._arrays)

    @torch.no_grad()
    def _outputs(self, observations: Tree, memory: Array) -> tuple[Array, Array]:
        model = self.model
        tensors, before = self._copies({leaf.name: observations[leaf.name] for leaf in model.spaces.visible}, memory)
        with self._device.computing():
            features, after = model.advance(model.encode(tensors), before)
            return model.policy(features).cpu().numpy(), after.cpu().numpy()

    @torch.no_grad()
    def _predictions(self, observations: Tree, memory: Array) -> Array:
        model, (tensors, before) = self.model, self._copies(observations, memory)
        assert isinstance(model, ActorCritic)
        features, _ = model.advance(inputs := model.encode(tensors), before)
        return model.predict(model.for_critic(features, inputs)).cpu().numpy()

    def _copies(self, observations: Tree, memory: Array) -> tuple[dict[str, Tensor], Tensor]:
        copies: tuple[dict[str, Tensor], Tensor] = mapped(torch.clone, self._device.upload((observations, memory)))
        return copies
