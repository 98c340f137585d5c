"""Implicit Q-learning (Kostrikov et al., 2021, arXiv:2110.06169). It never asks for the value of an unseen action."""

import torch

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import IqlConfig
from trouper.losses import expectile_loss, imitation_loss
from trouper.networks import Critics, PolicyModel, Target, ValueNetwork
from trouper.optim import Adam


class Iql:
    def __init__(self, model: PolicyModel, config: IqlConfig) -> None:
        self.model, self.config = model, config
        self.critics = Critics(model, config.critics, layer_norm=config.layer_norm)
        self.target_critics = Target(self.critics)
        self.value_network = ValueNetwork(model, layer_norm=config.layer_norm)
        self.policy_optimizer = Adam(model, config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)
        self.value_optimizer = Adam(self.value_network, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step for each of the three networks, all from the same parameters."""
        config = self.config
        with torch.no_grad():
            targets = batch.rewards + batch.discounts * self.value_network(batch.next_inputs)
            action_values = self.target_critics(batch.inputs, batch.actions).amin(0)

        advantages = action_values - self.value_network(batch.inputs)
        state_value_loss = batch.mean(expectile_loss(advantages, config.expectile))

        values = self.critics(batch.inputs, batch.actions)  # [critics, N]
        errors = values - targets
        value_loss = batch.mean(errors.square().mean(0))

        weights = (config.advantage_scale * advantages.detach()).exp().clamp(max=config.max_weight)
        policy_loss = batch.mean(weights * imitation_loss(self.model(batch.inputs), batch.actions))

        self.value_optimizer.step(state_value_loss)
        grad_norm, policy_grad_norm = self.critic_optimizer.step(value_loss), self.policy_optimizer.step(policy_loss)
        if batch.every(config.target_interval):
            self.target_critics.update(config.tau)
        return {
            "td_errors": errors.abs().mean(0),
            "value_loss": value_loss,
            "q_value": values.mean(),
            "grad_norm": grad_norm,
            "expectile_loss": state_value_loss,
            "policy_loss": policy_loss,
            "policy_grad_norm": policy_grad_norm,
            "advantage_weight": weights.mean(),
            "lr": self.policy_optimizer.lr,
        }
