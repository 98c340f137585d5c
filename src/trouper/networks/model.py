"""What the learner broadcasts: a policy, and every normaliser that it depends on."""

import torch
from torch import Tensor, nn

from trouper.arrays import Tree
from trouper.errors import JobError
from trouper.maths.moments import Moments
from trouper.networks.blueprint import Blueprint
from trouper.networks.encoder import Encoder, Inputs, input_groups, scaled
from trouper.networks.memory import Memory
from trouper.networks.mlp import Mlp
from trouper.networks.settings import OBSERVATION_CLIP, VARIANCE_FLOOR
from trouper.spaces import Leaf


class Model(nn.Module):
    """Observations go through `encode`, the encoder, any memory, and then the policy's MLP."""

    policy: Mlp

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint, self.spaces, network = blueprint, blueprint.spaces, blueprint.network
        self._groups = input_groups(self.spaces.inputs, blueprint)
        self.observation_moments, self._moments = nn.ModuleDict(), dict[str, Moments]()
        for index, leaf in enumerate(self.spaces.inputs):
            if blueprint.normalize.observations and leaf.kind == "real":
                self.observation_moments[str(index)] = self._moments[leaf.name] = Moments(leaf.size)
        self.return_moments = Moments()
        self.encoder = Encoder(self.spaces.visible, blueprint)
        remembers = network.memory != "none"
        self.memory = Memory(network.memory, self.encoder.width, network.memory_size) if remembers else None
        self.width = self.memory.features if self.memory else self.encoder.width

    def encode(self, observations: dict[str, Tensor]) -> Inputs:
        """Takes raw observations [N, ...], with or without the critic's own. Pictures stay in their dtype."""
        inputs = {}
        for key, leaves in self._groups.items():
            if (first := leaves[0]).name not in observations:
                continue
            parts = [self._encode_leaf(leaf, observations[leaf.name]) for leaf in leaves]
            if key == first.name:
                inputs[key] = parts[0].reshape(-1, *first.input_shape)
            else:
                parts = [scaled(leaf, part) for leaf, part in zip(leaves, parts, strict=True)]
                inputs[key] = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return inputs

    def advance(self, inputs: Inputs, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step: what the policy's MLP takes, and the next memory."""
        features = self.encoder.forward(inputs)
        return self.memory.step(features, memory) if self.memory else (features, memory)

    def fit_observations(self, observations: dict[str, Tensor], valid: Tensor) -> None:
        """Adds the valid ones of raw observations [N, ...] to the observation normalisers."""
        for name, moments in self._moments.items():
            moments.update(observations[name].reshape(len(valid), -1), valid)

    @property
    def reward_scale(self) -> Tensor:
        """What rewards are divided by: 1, until `return_moments` has been given running returns."""
        return deviation(self.return_moments)

    def take(self, arrays: Tree) -> None:
        """Copies in the arrays of a `Weights`."""
        own = self.state_dict()
        for name in sorted(own.keys() | arrays.keys()):
            wanted, given = (tuple(side[name].shape) if name in side else "absent" for side in (own, arrays))
            if wanted != given:
                raise JobError(
                    f"the saved weights don't fit the network: {name} was {given}, and is now {wanted}. "
                    "Restore the encoder's code to what it was trained with"
                )
            own[name].numpy()[...] = arrays[name]

    def _encode_leaf(self, leaf: Leaf, values: Tensor) -> Tensor:
        values = values.reshape(-1, leaf.size)
        if leaf.kind == "category":
            ones = values.long() + torch.tensor(leaf.one_hot_offsets.tolist())
            return torch.zeros(values.shape[0], leaf.features).scatter_(1, ones, 1.0)
        if (moments := self._moments.get(leaf.name)) is not None:
            # Wider inputs lose their offset before they lose their precision.
            dtype = torch.float32 if values.dtype == torch.float32 else torch.float64
            values = (values.to(dtype) - moments.mean.to(dtype)) / deviation(moments).to(dtype)
            values = values.clamp_(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        return values if leaf.kind == "pixels" else values.float()


class ActingModel(Model):
    """For an algorithm that learns from replay. Its critics stay with the learner."""

    epsilon: Tensor
    action_noise: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        network, head = blueprint.network, blueprint.head
        self.head = head
        self.policy = Mlp((self.width, *network.hidden, head.width), network.activation, layer_norm=head.layer_norm)
        if head.kind == "squashed":
            self.policy.get_parameter(f"{len(network.hidden)}.bias").data[head.actions :] += network.log_std
        self.register_buffer("epsilon", torch.ones(()))
        self.register_buffer("action_noise", torch.zeros(()))


def deviation(moments: Moments) -> Tensor:
    return (moments.variance + VARIANCE_FLOOR).sqrt()
