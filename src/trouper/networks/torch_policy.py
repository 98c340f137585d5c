"""Acting with the learner's own modules, for what NumPy can't do or does slowly."""

import torch

from trouper.arrays import Array, Tree
from trouper.networks.acting import ActingPolicy
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.blueprint import Blueprint
from trouper.networks.model import ActingModel, Model
from trouper.networks.tensors import concatenate
from trouper.randomness import GlobalGenerators
from trouper.weights import Weights


class TorchPolicy(ActingPolicy):
    def __init__(self, blueprint: Blueprint, weights: Weights) -> None:
        with GlobalGenerators(0, "acting").active():  # so that the caller's generators stay as they are
            self.model: Model = ActingModel(blueprint) if blueprint.head.from_replay else ActorCritic(blueprint)
        self.model.requires_grad_(False)
        super().__init__(blueprint.head, weights, self.model.memory.width if self.model.memory else 0)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.model.take(self._arrays)

    @torch.no_grad()
    def _outputs(self, observations: Tree, memory: Array) -> tuple[Array, Array]:
        tensors = {leaf.name: concatenate([observations[leaf.name]], 0) for leaf in self.model.spaces.visible}
        features, remembered = self.model.advance(self.model.encode(tensors), torch.tensor(memory))
        return self.model.policy(features).numpy(), remembered.numpy()

    @torch.no_grad()
    def _predictions(self, observations: Tree, memory: Array) -> Array:
        model = self.model
        assert isinstance(model, ActorCritic)
        inputs = model.encode({name: concatenate([values], 0) for name, values in observations.items()})
        features, _ = model.advance(inputs, torch.tensor(memory))
        return model.predict(model.for_critic(features, inputs)).numpy()
