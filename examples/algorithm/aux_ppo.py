"""PPO with an auxiliary loss: the policy's features and an action must predict the next features.

The loss reaches the policy through the encoder, which the actor and the critic share. Vector observations have no
encoder by default, so this file has one for the job to name.
"""

import math

import torch
from torch import Tensor, nn

from trouper import Metrics, Minibatch, Rollout, compiled, mean_metrics, scheduled
from trouper.algorithms import ActorCriticConfig, Count, Fraction, Positive, Retunable, Schedule, ShapesNetworks
from trouper.losses import approximate_kl, clipped_surrogate_loss, gae
from trouper.networks import ActorCritic, Mlp
from trouper.optim import Adam


class Encoder(nn.Module):
    """Maps every part of an observation to one layer of shared features."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], width: int = 64) -> None:
        super().__init__()
        self.keys = list(shapes)
        self.linear = nn.Linear(sum(math.prod(shape) for shape in shapes.values()), width)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return self.linear(torch.cat([observations[key].flatten(1) for key in self.keys], 1)).tanh()


class AuxPpoConfig(ActorCriticConfig):
    epochs: Retunable[Count] = 4
    clip: Retunable[Positive] = 0.2
    gae_lambda: Retunable[Fraction] = 0.95
    # The auxiliary loss has this weight, and its network has one hidden layer of this width.
    dynamics_weight: Retunable[Schedule] = 1.0
    dynamics_width: ShapesNetworks[Count] = 64


class AuxPpo:
    def __init__(self, model: ActorCritic, config: AuxPpoConfig) -> None:
        self.model, self.config = model, config
        sizes = [model.feature_size + model.action_size, config.dynamics_width, model.encoder.width]
        self.dynamics = Mlp(sizes).to(model.device)
        self.optimizer = Adam([model, self.dynamics], config.lr, {model.critic: config.critic_lr}, **config.adam)

    def update(self, rollout: Rollout) -> Metrics:
        """Learns from one round's steps."""
        config = self.config
        values, next_values = rollout.values()
        advantages = gae(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, config.gamma, config.gae_lambda
        )
        columns = {
            "advantages": rollout.standardize(advantages),
            "targets": self.model.fit_values(values + advantages, rollout.valid),
            "next_inputs": rollout.next_inputs,
        }
        steps = [
            self.step(batch)
            for _ in range(config.epochs)
            for batch in rollout.minibatches(config.minibatches, **columns)
        ]
        return mean_metrics(steps) | {"updates": len(steps)}

    @compiled
    def step(self, batch: Minibatch) -> Metrics:
        """Takes one gradient step."""
        config = self.config
        policy, values, features = self.model(batch.inputs)
        log_ratios = policy.log_prob(batch.actions) - batch.log_probs
        policy_loss = batch.mean(clipped_surrogate_loss(log_ratios, batch.advantages, config.clip))
        value_loss = batch.mean((values - batch.targets).square())
        entropy = batch.mean(policy.entropy())
        dynamics_loss = self.dynamics_loss(features, batch)
        self.optimizer.step(
            policy_loss
            + config.value_weight * value_loss
            - scheduled(config.entropy_weight) * entropy
            + scheduled(config.dynamics_weight) * dynamics_loss
        )
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "dynamics_loss": dynamics_loss,
            "entropy": entropy,
            "kl": batch.mean(approximate_kl(log_ratios)),
        }

    def dynamics_loss(self, features: Tensor, batch: Minibatch) -> Tensor:
        """Gives the squared error in predicting the next observation's features, which get no gradient."""
        with torch.no_grad():
            targets = self.model.encoder(batch.next_inputs)
        actions = batch.actions
        if self.model.is_discrete:
            actions = nn.functional.one_hot(actions, self.model.action_size).float()
        predictions = self.dynamics(torch.cat([features, actions], 1))
        return batch.mean((predictions - targets).square().mean(1))
