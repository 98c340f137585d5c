"""What the learner broadcasts: a policy, and every normaliser that it depends on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trouper.actions import option_table
from trouper.arrays import Array
from trouper.devices.tensors import borrowed
from trouper.distributions import (
    ActionValues,
    Categorical,
    Deterministic,
    Distribution,
    Gaussian,
    Mixed,
    SquashedGaussian,
)
from trouper.errors import JobError
from trouper.networks.bodies import new_body, new_network
from trouper.networks.cores import OwnCore, new_core
from trouper.networks.encoder import Encoder, Inputs, features_of, input_groups, scaled
from trouper.networks.mlp import Mlp
from trouper.networks.model_config import ModelConfig
from trouper.networks.moments import Moments
from trouper.networks.own_head import OwnHead
from trouper.networks.standardising import shift_and_divisor
from trouper.spaces import MASK, Leaf

_STATISTICS = ("observation_moments", "return_moments", "value_moments", "reward_size", "return_bound", "return_range")
_LEARNED = ("encoder", "memory", "critic_encoder", "policy", "head", "critic", "log_std", "weight_deviations")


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

    def update(self, samples: Tensor, valid: Tensor) -> None:
        super().update(samples, valid)
        self.refresh()

    def refresh(self) -> None:
        """Call it after the moments have changed. It writes in place, since a graph holds the addresses."""
        shift, divisor = shift_and_divisor(self._leaf, self.mean, self.variance)
        self.shift.copy_(shift)
        self.divisor.copy_(divisor)


class Model(nn.Module):
    """Observations go through `normalize`, the encoder, any recurrent core, the policy's body, and its head.

    The names of its modules are those of the saved weights, and their order is that of an optimiser's saved state.
    """

    policy: nn.Module
    head: OwnHead | None
    log_std: nn.Parameter | None
    table: Tensor
    support: Tensor
    action_noise: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.spaces = config, config.spaces
        self._groups = input_groups(self.spaces.inputs, config)
        # The user's encoder takes these apart, in their own shapes, and an algorithm may still read them joined.
        self._shaped_vectors = [
            own.name for own in self.spaces.visible if config.network.own_encoder and not own.channels
        ]
        self._encoded = {leaf.name: config.normalize.encoded(leaf) for leaf in self.spaces.inputs}
        self.observation_moments, self._moments = nn.ModuleDict(), dict[str, Standardiser]()
        for index, leaf in enumerate(self.spaces.inputs):
            if config.normalize.standardises(leaf):
                self.observation_moments[str(index)] = self._moments[leaf.name] = Standardiser(leaf.row)
            if leaf.kind == "category":
                self.register_buffer(f"one_hots_{index}", torch.tensor(np.array(leaf.one_hots)), persistent=False)
        self.register_buffer("table", torch.tensor(option_table(self.spaces.action.sizes)), persistent=False)
        self.return_moments = Moments()
        self.encoder = Encoder(self.spaces.visible, config)
        self.memory = new_core(config, self.encoder.width) if self.spaces.visible else None
        self.feature_size = self.memory.features if self.memory else self.encoder.width

    @property
    def device(self) -> torch.device:
        return self.table.device

    @property
    def own_core(self) -> Any:
        """The module that the job names as `network.memory`, for an algorithm that calls it itself."""
        if not isinstance(self.memory, OwnCore):
            raise ValueError("this job's network.memory names no module")
        return self.memory.module

    @property
    def action_size(self) -> int:
        """The number of a Discrete space's options, or of a Box's dimensions."""
        return self.spaces.action.size

    @property
    def is_discrete(self) -> bool:
        return self.spaces.action.kind == "discrete"

    def normalize(self, observations: dict[str, Tensor]) -> Inputs:
        """Takes raw observations [N, ...], with or without the critic's own."""
        parts = {}
        for key, leaves in self._groups.items():
            if leaves[0].name not in observations:
                continue
            values = [self._normalise_leaf(leaf, observations[leaf.name]) for leaf in leaves]
            if key == leaves[0].name:
                parts[key] = values[0].reshape(-1, *leaves[0].input_shape)
            else:
                values = [scaled(self._encoded[leaf.name], own) for leaf, own in zip(leaves, values, strict=True)]
                parts[key] = values[0] if len(values) == 1 else torch.cat(values, 1)
        if self._shaped_vectors:
            values = [scaled(self._encoded[name], parts[name]).flatten(1) for name in self._shaped_vectors]
            parts.setdefault("flat", torch.cat(values, 1))
        return Inputs(parts, observations.get(MASK))

    def features(self, inputs: Inputs) -> Tensor:
        """Gives what the encoder and any recurrent core make of the inputs, as [N, feature_size]."""
        return features_of(inputs, self.encoder, self.memory)

    def policy_hidden(self, features: Tensor) -> Tensor:
        """Gives the last hidden layer of the policy's body, as [N, policy_hidden_size], for an auxiliary head."""
        if isinstance(self.policy, Mlp):
            return self.policy.hidden(features)
        body = self.policy if self.head is not None else next(self.policy.children())
        hidden: Tensor = body(features)
        return hidden

    @property
    def policy_hidden_size(self) -> int:
        with torch.no_grad():
            return self.policy_hidden(torch.zeros(1, self.feature_size, device=self.device)).shape[1]

    def advance(self, inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the features of one step, and the next hidden state."""
        features = self.encoder(inputs)
        return self.memory.step(features, state) if self.memory else (features, state)

    def distribution(self, inputs: Inputs) -> Distribution:
        """Gives the policy's distribution over actions."""
        return self.to_distribution(self.policy(self.features(inputs)), inputs.mask)

    def to_distribution(self, outputs: Tensor, mask: Tensor | None) -> Distribution:
        """Applies the action head to the outputs of `policy`."""
        head, options = self.config.head, sum(self.spaces.action.sizes)
        if self.head is not None:
            distribution: Distribution = self.head(outputs, mask)
            return distribution
        if head.kind == "categorical":
            return Categorical(outputs, mask)
        if head.kind == "squashed":
            return SquashedGaussian(*outputs.chunk(2, 1))
        if head.kind == "deterministic":
            return Deterministic(outputs.tanh(), self.action_noise)
        if head.kind == "greedy":
            outputs = outputs.reshape(-1, head.actions + head.duelling, head.atoms)
            if head.duelling:
                state_values, advantages = outputs.split([1, head.actions], 1)
                outputs = advantages + (state_values - advantages.mean(1, keepdim=True))
            return ActionValues(outputs, self.support, mask)
        if not options and self.log_std is not None:
            return Gaussian(outputs, self.log_std)
        gaussian = None if self.log_std is None else Gaussian(outputs[:, options:], self.log_std)
        return Mixed(outputs[:, :options], mask, self.table, gaussian)

    def fit_observations(self, observations: dict[str, Tensor], valid: Tensor) -> None:
        """Adds the valid ones of raw observations [N, ...] to the observation normalisers."""
        for name, moments in self._moments.items():
            samples, counted = observations[name].reshape(-1, len(moments.mean)), valid
            if self._encoded[name].entities:
                counted = (samples.view(len(valid), -1, samples.shape[1]).ne(0).any(2) & valid[:, None]).flatten()
            moments.update(samples, counted)

    def fit_rewards(self, running_returns: Tensor, valid: Tensor) -> None:
        if self.config.normalize.rewards is True:
            self.return_moments.update(running_returns.flatten(), valid.flatten())

    @property
    def reward_divisor(self) -> Tensor:
        """What rewards are divided by before they are learned from."""
        return self.return_moments.deviation / self.config.normalize.reward_scale

    def statistics(self) -> list[object]:
        """Gives the parts that follow the data and not a gradient, which a target network shares with it."""
        running = [module for name, module in self.named_children() if name in _STATISTICS]
        return [self.config, *running, *self.buffers(recurse=False)]

    def take(self, arrays: Mapping[str, Array | Tensor]) -> None:
        """Copies in the arrays of a `Weights`. It ignores any part that an algorithm has added to the model."""
        own = self.state_dict()
        for name in sorted(own.keys() | {name for name in arrays if name.partition(".")[0] in _LEARNED}):
            wanted, given = (tuple(side[name].shape) if name in side else "absent" for side in (own, arrays))
            if wanted != given:
                raise JobError(
                    f"the saved weights don't fit the network: {name} was {given}, and is now {wanted}. "
                    "Restore your module's code to what it was trained with"
                )
        sources = (arrays[name] for name in own)
        tensors = [x if isinstance(x, Tensor) else borrowed(x).to(self.device) for x in sources]
        torch._foreach_copy_(list(own.values()), tensors)
        for moments in self._moments.values():
            moments.refresh()

    def _add_policy(self, last_gain: float | None) -> None:
        config, head, network = self.config, self.config.head, self.config.network
        self.head, self.log_std = None, None
        if own := network.own("head"):
            self.policy, width = new_body(config, network.actor_body, self.feature_size, head.layer_norm)
            self.head = OwnHead(own, config, width)
            return
        self.policy = new_network(
            config, network.actor_body, self.feature_size, head.width, last_gain=last_gain, layer_norm=head.layer_norm
        )
        dimensions = head.actions - sum(self.spaces.action.sizes)
        if head.kind == "squashed":
            *_, output_bias = self.policy.parameters()
            output_bias.data[head.actions :] += network.log_std
        elif head.kind in ("gaussian", "mixed") and dimensions:
            self.log_std = nn.Parameter(torch.full((dimensions,), network.log_std))

    def _normalise_leaf(self, leaf: Leaf, values: Tensor) -> Tensor:
        if leaf.entities:  # Padding stays at 0, and a last column is 1 for the rest.
            rows = values.reshape(-1, leaf.shape[1])
            is_present = (rows != 0).float().amax(1, keepdim=True)
            return torch.cat([self._normalise_leaf(leaf.row, rows) * is_present, is_present], 1)
        values = values.reshape(-1, leaf.size)
        if leaf.kind == "category":
            # On a GPU, a value outside its space is only noticed later, and an index out of range would end CUDA.
            elements, starts, widths, offsets = self.get_buffer(f"one_hots_{self.spaces.inputs.index(leaf)}")
            places = (values.long()[:, elements] - starts) % widths if leaf.embedded else values.long() - starts
            ones: Tensor = (places + offsets).clamp_(0, leaf.features - 1)
            return ones.new_zeros(values.shape[0], leaf.features, dtype=torch.float32).scatter_(1, ones, 1.0)
        limit = self.config.normalize.limit(leaf)
        if (moments := self._moments.get(leaf.name)) is not None and limit:
            # Wider inputs lose their offset before they lose their precision.
            dtype = torch.float32 if values.dtype in (torch.float32, torch.uint8) else torch.float64
            centred = values.to(dtype, copy=True).sub_(moments.shift.to(dtype))
            return centred.div_(moments.divisor.to(dtype)).float().clamp_(-limit, limit)
        if leaf.kind == "pixels":
            return values
        return values.float().clamp(-limit, limit) if limit else values.float()
