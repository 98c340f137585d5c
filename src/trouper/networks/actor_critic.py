"""The model of PPO and IMPALA: MLPs for the policy and the value, which share any encoder and memory."""

import torch
from torch import Tensor, nn

from trouper.actions import option_table
from trouper.devices.team import Team
from trouper.maths.moments import Moments
from trouper.networks import distributions
from trouper.networks.blueprint import Blueprint
from trouper.networks.encoder import Encoder, Inputs
from trouper.networks.memory import Unrolling
from trouper.networks.model import Model, deviation


class ActorCritic(Model):
    table: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        network, action, privileged = blueprint.network, self.spaces.action, self.spaces.privileged
        self.critic_encoder = Encoder(privileged, blueprint) if privileged else None
        critic_width = self.width + (self.critic_encoder.width if self.critic_encoder else 0)
        self.policy = self.new_mlp(self.width, action.size, last_gain=0.01)
        # A critic that starts at zero adds no noise of its own scale to the statistics of small rewards.
        self.critic = self.new_mlp(critic_width, 1, last_gain=0.0)
        dimensions = action.size - sum(action.sizes)
        self.log_std = nn.Parameter(torch.full((dimensions,), network.log_std)) if dimensions else None
        self.register_buffer("table", torch.tensor(option_table(action.sizes)), persistent=False)
        self.value_moments = Moments()

    def features(
        self, inputs: Inputs, sequences: Unrolling | None, encoded: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """What `score` and `predict` take. A model with a memory needs to know the rows' `sequences`."""
        features = self.encoder.forward(inputs) if encoded is None else encoded
        if self.memory and sequences:
            features = sequences.unroll(self.memory, features)
        return features, self.for_critic(features, inputs)

    def for_critic(self, features: Tensor, inputs: Inputs) -> Tensor:
        return torch.cat([features, self.critic_encoder(inputs)], 1) if self.critic_encoder else features

    def score(self, outputs: Tensor, mask: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
        """From the policy's outputs: log-probabilities of `actions`, and entropies."""
        if self.blueprint.head.kind == "mixed":
            return distributions.mixed(outputs, mask, self.table, self.log_std, actions)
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

    def fit_targets(self, returns: Tensor, valid: Tensor, team: Team) -> Tensor:
        """Adds the valid `returns` to the value normaliser, and gives what the critic should output for each."""
        if self.blueprint.normalize.values:
            self.value_moments.update(returns, valid, team)
        return (returns - self.value_moments.mean) / self.value_deviation
