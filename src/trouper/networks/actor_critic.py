"""The model of an on-policy algorithm: a policy and a critic, which share any encoder and recurrent core."""

from typing import NamedTuple

import torch
from torch import Tensor

from trouper.distributions import Categorical, Distribution
from trouper.networks.bodies import new_network
from trouper.networks.encoder import Encoder, Inputs
from trouper.networks.model import Model
from trouper.networks.model_config import ModelConfig
from trouper.networks.moments import Moments


class Prediction(NamedTuple):
    """What an `ActorCritic` makes of N observations."""

    policy: Distribution
    values: Tensor  # [N], normalised as `fit_values` normalises returns
    features: Tensor  # [N, feature_size], which the policy and the critic share


class ActorCritic(Model):
    """Calling it on `Inputs` gives a `Prediction`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        privileged = self.spaces.privileged
        self.critic_encoder = Encoder(privileged, config) if privileged else None
        self._add_policy(last_gain=0.01)
        inputs = self.feature_size + (self.critic_encoder.width if self.critic_encoder else 0)
        # A critic that starts at zero adds no noise of its own scale to the statistics of small rewards.
        outputs = config.head.actions if config.head.q_critic else 1
        self.critic = new_network(config, config.network.critic_body, inputs, outputs, last_gain=0.0)
        self.value_moments = Moments()

    def forward(self, inputs: Inputs) -> Prediction:
        features = self.features(inputs)
        policy = self.to_distribution(self.policy(features), inputs.mask)
        return Prediction(policy, self.predict_values(features, inputs), features)

    def predict_values(self, features: Tensor, inputs: Inputs) -> Tensor:
        """Gives the normalised values of the states, as [N]."""
        values = self.run_critic(features, inputs)
        if self.config.head.q_critic:
            return (Categorical(self.policy(features), inputs.mask).probs.detach() * values).sum(1)
        return values.squeeze(1)

    def run_critic(self, features: Tensor, inputs: Inputs) -> Tensor:
        """Gives [N, 1], or MMD's [N, options]. It reads anything that only the critic sees from the inputs."""
        if self.critic_encoder:
            features = torch.cat([features, self.critic_encoder(inputs)], 1)
        values: Tensor = self.critic(features)
        return values

    def fit_values(self, returns: Tensor, valid: Tensor) -> Tensor:
        """Adds the valid returns to the value normaliser, and gives them normalised, as targets for the critic."""
        if self.config.normalize.values:
            self.value_moments.update(returns.flatten(), valid.flatten())
        return self.normalize_values(returns)

    def normalize_values(self, values: Tensor) -> Tensor:
        return (values - self.value_moments.mean.float()) / self.value_scale

    def denormalize_values(self, values: Tensor) -> Tensor:
        """Gives normalised values in the units of the rewards that are learned from."""
        return values * self.value_scale + self.value_moments.mean.float()

    @property
    def value_scale(self) -> Tensor:
        """The deviation of the returns so far, or 1 without `normalize.values`."""
        return self.value_moments.deviation.float()
