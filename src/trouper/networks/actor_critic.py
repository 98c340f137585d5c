"""The model of PPO and IMPALA: separate policy and value networks."""

import torch
from torch import Tensor, nn

from trouper.maths.moments import Moments
from trouper.networks import distributions
from trouper.networks.mlp import Mlp
from trouper.networks.model import Model, deviation
from trouper.networks.settings import NetworkSettings, NormalizeSettings
from trouper.spaces import Ranges, Spaces


class ActorCritic(Model):
    def __init__(self, spaces: Spaces, network: NetworkSettings, normalize: NormalizeSettings) -> None:
        super().__init__(spaces, normalize)
        self._normalize = normalize
        sizes = (spaces.features, *network.hidden)
        self.policy = Mlp((*sizes, spaces.action.size), network.activation, last_gain=0.01)
        # A critic that starts at zero adds no noise of its own scale to the statistics of small rewards.
        self.critic = Mlp((*sizes, 1), network.activation, last_gain=0.0)
        continuous = isinstance(spaces.action, Ranges)
        self.log_std = nn.Parameter(torch.full((spaces.action.size,), network.log_std)) if continuous else None
        self.critic_parameters = list(self.critic.parameters())
        self.policy_parameters = [p for name, p in self.named_parameters() if not name.startswith("critic.")]
        self.value_moments = Moments()

    def score(self, features: Tensor, mask: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities of `actions`, and the policy's entropies."""
        outputs = self.policy(features)
        if self.log_std is None:
            return distributions.categorical(outputs, mask, actions)
        return distributions.gaussian(outputs, self.log_std, actions)

    def predict(self, features: Tensor) -> Tensor:
        """The critic's outputs [N], in the units of `fit_targets`."""
        outputs: Tensor = self.critic(features)
        return outputs.squeeze(1)

    def to_values(self, predictions: Tensor) -> Tensor:
        """The critic's outputs in the units of the rewards that it learns from."""
        return predictions * self.value_deviation + self.value_moments.mean

    @property
    def value_deviation(self) -> Tensor:
        return deviation(self.value_moments)

    def fit_targets(self, returns: Tensor, valid: Tensor) -> Tensor:
        """Adds the valid `returns` to the value normaliser, and gives what the critic should output for each."""
        if self._normalize.values:
            self.value_moments.update(returns, valid)
        return (returns - self.value_moments.mean) / self.value_deviation
