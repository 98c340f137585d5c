"""The model of an algorithm that learns action values: a policy and its normalisers. Critics stay with the learner."""

import torch
from torch import Tensor, nn

from trouper.distributions import Distribution
from trouper.networks.encoder import Inputs
from trouper.networks.mlp import Mlp
from trouper.networks.model import Model
from trouper.networks.model_config import ModelConfig
from trouper.networks.noisy import FIRST_DEVIATION, noisy_layer
from trouper.networks.reward_ranges import ReturnBound, ReturnRange, RewardSize


class PolicyModel(Model):
    """Calling it on `Inputs` gives the policy's distribution. Any noisy layers draw new noise for each call."""

    epsilon: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._add_policy(last_gain=None)
        self.register_buffer("epsilon", torch.ones(()))
        self.register_buffer("action_noise", torch.zeros(()))
        self.register_buffer("support", torch.tensor(config.head.support), persistent=any(config.head.follows))
        self.reward_size = RewardSize() if config.normalize.rewards == "auto" else None
        self.return_bound = ReturnBound() if config.normalize.rewards == "bounded" else None
        self.return_range = ReturnRange() if any(config.head.follows) else None
        self.weight_deviations = _first_deviations(self.policy) if config.head.noisy else None

    def forward(self, inputs: Inputs) -> Distribution:
        if self.weight_deviations is None:
            return self.distribution(inputs)
        assert isinstance(self.policy, Mlp)
        deviations, parameters = iter(self.weight_deviations), []
        for layer in self.policy:
            weight, bias = layer.parameters()
            normals = torch.randn(sum(weight.shape), device=self.device)
            parameters += noisy_layer(weight, bias, next(deviations), next(deviations), normals)
        return self.to_distribution(self.policy.with_parameters(self.features(inputs), parameters), inputs.mask)

    def explore(self, epsilon: float, noise: float = 0.0) -> None:
        """Sets the share of random actions, and the deviation of the noise on a deterministic policy's others."""
        self.epsilon.fill_(epsilon)
        self.action_noise.fill_(noise)

    @property
    def reward_divisor(self) -> Tensor:
        if scaler := self.reward_size or self.return_bound:
            return scaler.divisor / self.config.normalize.reward_scale
        return super().reward_divisor

    def fit_support(self) -> None:
        """Moves the ends of a distributional head's support that follow the returns."""
        assert self.return_range
        head, (low, high) = self.config.head, self.return_range.bounds / self.reward_divisor
        low = low if head.follows[0] else torch.full_like(low, head.support[0])
        high = high if head.follows[1] else torch.full_like(high, head.support[-1])
        fitted = low + (high - low) * torch.linspace(0, 1, len(self.support), device=low.device)
        self.support.copy_(torch.where(high > low, fitted, self.support))  # It has no width until a reward comes.


def _first_deviations(layers: nn.Module) -> nn.ParameterList:
    """Gives those of each layer's weight, and then of its bias."""
    linears = [layer for layer in layers.modules() if isinstance(layer, nn.Linear)]
    return nn.ParameterList(
        torch.full_like(own, FIRST_DEVIATION / layer.in_features**0.5)
        for layer in linears
        for own in layer.parameters()
    )
