"""What the learner broadcasts: a policy, and every normaliser that it depends on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trouper.actions import option_table
from trouper.arrays import Tree
from trouper.devices.team import ALONE, Team
from trouper.devices.tensors import borrowed
from trouper.errors import JobError
from trouper.maths.moments import Moments
from trouper.maths.reward_ranges import ReturnRange, RewardSize
from trouper.networks import distributions
from trouper.networks.blueprint import Blueprint
from trouper.networks.encoder import Encoder, Inputs, Picture, input_groups, scaled
from trouper.networks.memory import Memory
from trouper.networks.mlp import Mlp
from trouper.networks.settings import VARIANCE_FLOOR
from trouper.networks.standardising import shift_and_divisor
from trouper.spaces import Leaf


class Standardiser(Moments):
    """A leaf's running moments, and the shift and divisor that follow from them."""

    shift: Tensor
    divisor: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf.size, deviation=leaf.scale)
        self._leaf = leaf
        for name in ("shift", "divisor"):
            self.register_buffer(name, torch.zeros_like(self.mean), persistent=False)
        self.refresh()

    def update(self, samples: Tensor, valid: Tensor, team: Team = ALONE) -> None:
        super().update(samples, valid, team)
        self.refresh()

    def refresh(self) -> None:
        """Call it after the moments have changed. It writes in place, since a graph holds the addresses."""
        shift, divisor = shift_and_divisor(self._leaf, self.mean, self.variance)
        self.shift.copy_(shift)
        self.divisor.copy_(divisor)


class Model(nn.Module):
    """Observations go through `encode`, the encoder, any memory, and then the policy's MLP."""

    policy: Mlp

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint, self.spaces, network = blueprint, blueprint.spaces, blueprint.network
        self._groups = input_groups(self.spaces.inputs, blueprint)
        self._encoded = {leaf.name: blueprint.normalize.encoded(leaf) for leaf in self.spaces.inputs}
        self.observation_moments, self._moments = nn.ModuleDict(), dict[str, Standardiser]()
        for index, leaf in enumerate(self.spaces.inputs):
            if blueprint.normalize.standardises(leaf):
                self.observation_moments[str(index)] = self._moments[leaf.name] = Standardiser(leaf)
            if leaf.kind == "category":
                self.register_buffer(f"one_hots_{index}", torch.tensor(np.array(leaf.one_hots)), persistent=False)
        self.return_moments = Moments()
        self.encoder = Encoder(self.spaces.visible, blueprint)
        remembers = network.memory != "none"
        self.memory = Memory(network.memory, self.encoder.width, network.memory_size) if remembers else None
        self.width = self.memory.features if self.memory else self.encoder.width

    def new_mlp(self, inputs: int, outputs: int, **options: Any) -> Mlp:
        """With the job's hidden layers, activation and precision."""
        network = self.blueprint.network
        return Mlp((inputs, *network.hidden, outputs), network.activation, bf16=self.blueprint.bf16, **options)

    def use_plain_layers(self) -> None:
        """torch's own, which are slower and have second derivatives."""
        for module in self.modules():
            if isinstance(module, Mlp | Picture):
                module.plain = True

    def encode(self, observations: dict[str, Tensor]) -> Inputs:
        """Takes raw observations [N, ...], with or without the critic's own. Plain pixels stay in their dtype."""
        inputs = {}
        for key, leaves in self._groups.items():
            if (first := leaves[0]).name not in observations:
                continue
            parts = [self._encode_leaf(leaf, observations[leaf.name]) for leaf in leaves]
            if key == first.name:
                inputs[key] = parts[0].reshape(-1, *first.input_shape)
            else:
                parts = [scaled(self._encoded[leaf.name], part) for leaf, part in zip(leaves, parts, strict=True)]
                inputs[key] = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return inputs

    def advance(self, inputs: Inputs, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step: what the policy's MLP takes, and the next memory."""
        features = self.encoder.forward(inputs)
        return self.memory.step(features, memory) if self.memory else (features, memory)

    def scores(self, outputs: Tensor) -> Tensor:
        """From the policy's outputs, what a head chooses by."""
        return outputs

    def fit_observations(self, observations: dict[str, Tensor], valid: Tensor, team: Team) -> None:
        """Adds the valid ones of raw observations [N, ...] to the observation normalisers."""
        for name, moments in self._moments.items():
            moments.update(observations[name].reshape(len(valid), -1), valid, team)

    @property
    def reward_divisor(self) -> Tensor:
        """Its deviation is 1, until `return_moments` has been given running returns."""
        return deviation(self.return_moments) / self.blueprint.normalize.reward_scale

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
            own[name].copy_(borrowed(arrays[name]))
        for moments in self._moments.values():
            moments.refresh()

    def _encode_leaf(self, leaf: Leaf, values: Tensor) -> Tensor:
        values = values.reshape(-1, leaf.size)
        if leaf.kind == "category":
            # On a GPU, a value outside its space is only noticed later, and an index out of range would end CUDA.
            elements, starts, widths, offsets = self.get_buffer(f"one_hots_{self.spaces.inputs.index(leaf)}")
            places = (values.long()[:, elements] - starts) % widths if leaf.embedded else values.long() - starts
            ones: Tensor = (places + offsets).clamp_(0, leaf.features - 1)
            return ones.new_zeros(values.shape[0], leaf.features, dtype=torch.float32).scatter_(1, ones, 1.0)
        limit = self.blueprint.normalize.limit(leaf)
        if (moments := self._moments.get(leaf.name)) is not None and limit:
            # Wider inputs lose their offset before they lose their precision.
            dtype = torch.float32 if values.dtype in (torch.float32, torch.uint8) else torch.float64
            centred = values.to(dtype, copy=True).sub_(moments.shift.to(dtype))
            return centred.div_(moments.divisor.to(dtype)).float().clamp_(-limit, limit)
        if leaf.kind == "pixels":
            return values
        return values.float().clamp(-limit, limit) if limit else values.float()


class ActingModel(Model):
    """For an algorithm that learns from replay. Its critics stay with the learner."""

    epsilon: Tensor
    action_noise: Tensor
    support: Tensor
    table: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        network, head = blueprint.network, blueprint.head
        self.head = head
        self.policy = self.new_mlp(self.width, head.width, layer_norm=head.layer_norm)
        if head.kind == "squashed":
            self.policy.get_parameter(f"{len(network.hidden)}.bias").data[head.actions :] += network.log_std
        dimensions = head.actions - sum(head.sizes) if head.kind == "mixed" else 0
        self.log_std = nn.Parameter(torch.full((dimensions,), network.log_std)) if dimensions else None
        self.register_buffer("table", torch.tensor(option_table(head.sizes)), persistent=False)
        self.register_buffer("epsilon", torch.ones(()))
        self.register_buffer("action_noise", torch.zeros(()))
        self.register_buffer("support", torch.tensor(head.support), persistent=any(head.follows))
        self.reward_size = RewardSize() if blueprint.normalize.rewards == "auto" else None
        self.return_range = ReturnRange() if any(head.follows) else None

    @property
    def reward_divisor(self) -> Tensor:
        if self.reward_size:
            return self.reward_size.divisor / self.blueprint.normalize.reward_scale
        return super().reward_divisor

    def fit_support(self) -> None:
        """Moves the ends of a distributional head's support that follow the returns."""
        assert self.return_range
        low, high = self.return_range.bounds / self.reward_divisor
        given_low, given_high = self.head.support[0], self.head.support[-1]
        low = low if self.head.follows[0] else torch.full_like(low, given_low)
        high = high if self.head.follows[1] else torch.full_like(high, given_high)
        fitted = low + (high - low) * torch.linspace(0, 1, len(self.support), device=low.device)
        self.support.copy_(torch.where(high > low, fitted, self.support))  # It has no width until a reward comes.

    def scores(self, outputs: Tensor) -> Tensor:
        if self.head.kind != "greedy":
            return outputs
        return distributions.expected_returns(distributions.return_outputs(outputs, self.head), self.support)


def deviation(moments: Moments) -> Tensor:
    return (moments.variance + VARIANCE_FLOOR).sqrt()
