"""What the learner broadcasts: a policy, and every normaliser that it depends on."""

import torch
from torch import Tensor, nn

from trouper.maths.moments import Moments
from trouper.networks.mlp import Mlp
from trouper.networks.settings import (
    OBSERVATION_CLIP,
    VARIANCE_FLOOR,
    HeadSettings,
    NetworkSettings,
    NormalizeSettings,
)
from trouper.spaces import Leaf, Spaces


class Model(nn.Module):
    """`ArrayPolicy` computes the same functions from the `state_dict` of any subclass."""

    policy: Mlp

    def __init__(self, spaces: Spaces, normalize: NormalizeSettings) -> None:
        super().__init__()
        self.spaces = spaces
        self._inputs = spaces.inputs
        self._observation_moments = {
            index: Moments(leaf.size)
            for index, leaf in enumerate(self._inputs)
            if normalize.observations and leaf.kind == "real"
        }
        self.observation_moments = nn.ModuleDict({str(i): m for i, m in self._observation_moments.items()})
        self.return_moments = Moments()

    def encode(self, observations: dict[str, Tensor]) -> Tensor:
        """Maps raw observations [N, ...] to the networks' inputs [N, features]. Nothing here is learned."""
        parts = [self._encode_leaf(i, leaf, observations[leaf.name]) for i, leaf in enumerate(self._inputs)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _encode_leaf(self, index: int, leaf: Leaf, values: Tensor) -> Tensor:
        values = values.reshape(len(values), leaf.size)
        if leaf.kind == "category":
            ones = values.long() + torch.tensor(leaf.one_hot_offsets)
            return torch.zeros(len(values), leaf.features).scatter_(1, ones, 1.0)
        if leaf.kind == "pixels":
            return values.float() / 255
        if (moments := self._observation_moments.get(index)) is not None:
            # Wider inputs lose their offset before they lose their precision.
            dtype = torch.float32 if values.dtype == torch.float32 else torch.float64
            values = (values.to(dtype) - moments.mean.to(dtype)) / deviation(moments).to(dtype)
            values = values.clamp_(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        return values.float()

    def fit_observations(self, observations: dict[str, Tensor], valid: Tensor) -> None:
        """Adds the valid ones of raw observations [N, ...] to the observation normalisers."""
        for index, moments in self._observation_moments.items():
            leaf = self._inputs[index]
            moments.update(observations[leaf.name].reshape(-1, leaf.size), valid)

    @property
    def reward_scale(self) -> Tensor:
        """What rewards are divided by: 1, until `return_moments` has been given running returns."""
        return deviation(self.return_moments)


class ActingModel(Model):
    """For an algorithm that learns from replay. Its critics stay with the learner."""

    epsilon: Tensor
    action_noise: Tensor

    def __init__(
        self, spaces: Spaces, network: NetworkSettings, normalize: NormalizeSettings, head: HeadSettings
    ) -> None:
        super().__init__(spaces, normalize)
        self.network, self.head = network, head
        sizes = (spaces.features, *network.hidden, head.width)
        self.policy = Mlp(sizes, network.activation, layer_norm=head.layer_norm)
        if head.kind == "squashed":
            self.policy.get_parameter(f"{len(network.hidden)}.bias").data[head.actions :] += network.log_std
        self.register_buffer("epsilon", torch.ones(()))
        self.register_buffer("action_noise", torch.zeros(()))


def deviation(moments: Moments) -> Tensor:
    return (moments.variance + VARIANCE_FLOOR).sqrt()
