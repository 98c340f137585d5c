"""A small FlashSAC: SAC with categorical critics, normalised layers and weights, and returns of a fixed scale.

With cross-entropy on scaled returns, the critics' gradients don't depend on the scale of the env's rewards.
"""

import torch
from torch import Tensor, nn

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import FlashSacConfig
from trouper.losses import new_log_temperature, project, temperature_loss
from trouper.networks import CategoricalCritics, Mlp, PolicyModel, Target
from trouper.optim import Adam

FIRST_TEMPERATURE = 0.01


class FlashSac:
    def __init__(self, model: PolicyModel, config: FlashSacConfig) -> None:
        self.model, self.config = model, config
        self.critics = CategoricalCritics(model, config.critics, config.atoms, config.layer_norm)
        self.normalize_weights(self.critics.body)
        self.target_critics = Target(self.critics)
        self.target_entropy = config.entropy_for(model.spaces.action)
        self.log_temperature = new_log_temperature(config.temperature, model.device, FIRST_TEMPERATURE)
        self.policy_optimizer = Adam([model, self.log_temperature], config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step for the critics, and at every `policy_delay` updates, one for the policy."""
        model, config, critics = self.model, self.config, self.critics
        temperature, support = self.log_temperature.detach().exp(), critics.support

        with torch.no_grad():
            next_actions, next_log_probs = model(batch.next_inputs).rsample(batch.randn(model.action_size))
            probabilities = self.mixed_distribution(self.target_critics(batch.next_inputs, next_actions))
            soft_values = support - temperature * next_log_probs[:, None]
            returns = batch.rewards[:, None] + batch.discounts[:, None] * soft_values
            targets = project(probabilities, critics.places(returns), 0, len(support) - 1)
        logits = critics(batch.inputs, batch.actions)  # [critics, N, atoms]
        value_loss = batch.mean(-(targets * logits.log_softmax(2)).sum(2).mean(0))
        values = critics.means(logits.detach())
        errors = values - (targets * support).sum(1)
        metrics: Metrics = {"td_errors": errors.abs().mean(0), "value_loss": value_loss, "q_value": values.mean()}

        # The policy is stepped first, because its loss depends on the critics.
        if batch.every(config.policy_delay):
            actions, log_probs = model(batch.inputs).rsample(batch.randn(model.action_size))
            policy_values = critics.means(critics.evaluate(batch.inputs, actions)).mean(0)
            policy_loss = (temperature * log_probs - policy_values).mean()
            tuning = temperature_loss(self.log_temperature, -log_probs, self.target_entropy)
            metrics["policy_grad_norm"] = self.policy_optimizer.step(policy_loss + tuning)
            metrics |= {"policy_loss": policy_loss, "entropy": -log_probs.mean()}
        metrics["grad_norm"] = self.critic_optimizer.step(value_loss)
        self.normalize_weights(critics.body)
        if batch.every(config.target_interval):
            self.target_critics.update(config.tau)
        return metrics | {"temperature": temperature, "lr": self.policy_optimizer.lr}

    def mixed_distribution(self, logits: Tensor) -> Tensor:
        """Gives probabilities [N, atoms], between the critics' mean and those of the critic with the lowest value."""
        probabilities = logits.softmax(2)
        means = (probabilities * self.critics.support).sum(2, keepdim=True)
        is_lowest = (means <= means.amin(0)).float()
        pessimism = self.config.pessimism
        weights = pessimism * is_lowest / is_lowest.sum(0) + (1 - pessimism) / len(logits)
        return (weights * probabilities).sum(0)

    @torch.no_grad()
    def normalize_weights(self, body: nn.Module) -> None:
        """Gives each hidden unit's weights a norm of 1. If they grew, a step would change the unit less and less."""
        if self.config.normalize_weights and isinstance(body, Mlp):
            for layer in list(body)[:-1]:
                weight = layer.get_parameter("weight")
                weight.div_(weight.square().sum(-1, keepdim=True).sqrt().clamp(min=1e-8))
