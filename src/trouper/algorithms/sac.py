"""Soft actor-critic (Haarnoja et al., 2018, arXiv:1812.05905), and its Discrete form (arXiv:1910.07207).

Its keys also give REDQ (Chen et al., 2021, arXiv:2101.05982) and DroQ (Hiraoka et al., 2022, arXiv:2110.02034).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import SacConfig
from trouper.losses import new_log_temperature, temperature_loss
from trouper.networks import Critics, Inputs, PolicyModel, Target
from trouper.optim import Adam


class Sac:
    def __init__(self, model: PolicyModel, config: SacConfig) -> None:
        self.model, self.config = model, config
        self.critics = Critics(model, config.critics, layer_norm=config.layer_norm, dropout=config.dropout)
        self.target_critics = Target(self.critics)
        self.target_critics.network.train(config.dropout > 0)  # DroQ's targets have dropout too.
        self.target_entropy = config.entropy_for(model.spaces.action)
        self.log_temperature = new_log_temperature(config.temperature, model.device)
        self.policy_optimizer = Adam([model, self.log_temperature], config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step for the critics, and at every `policy_delay` updates, one for the policy."""
        config, temperature = self.config, self.log_temperature.detach().exp()

        with torch.no_grad():
            next_values, next_entropies = self.expected_values(self.target_values, batch.next_inputs, batch)
            targets = batch.rewards + batch.discounts * (next_values + temperature * next_entropies)
        values = self.critics(batch.inputs, batch.actions)  # [critics, N]
        errors = values - targets
        value_loss = batch.mean(errors.square().mean(0))
        metrics: Metrics = {"td_errors": errors.abs().mean(0), "value_loss": value_loss, "q_value": values.mean()}

        # Both gradients are taken at the same parameters, so a spare CPU can work on one beside the other.
        if batch.every(config.policy_delay):
            policy_values, entropies = self.expected_values(self.policy_values, batch.inputs, batch)
            policy_loss = -(policy_values + temperature * entropies).mean()
            tuning = temperature_loss(self.log_temperature, entropies, self.target_entropy, batch.inputs.mask)
            metrics["policy_grad_norm"] = self.policy_optimizer.step(policy_loss + tuning)
            metrics |= {"policy_loss": policy_loss, "entropy": entropies.mean()}
        metrics["grad_norm"] = self.critic_optimizer.step(value_loss)
        if batch.every(config.target_interval):
            self.target_critics.update(config.tau)
        return metrics | {"temperature": temperature, "lr": self.policy_optimizer.lr}

    def expected_values(
        self, action_values: Callable[..., Tensor], inputs: Inputs, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Gives the value of the policy's actions, and the policy's entropy, each as [N].

        They are exact for Discrete actions, and estimated from one sample for Box actions.
        """
        policy = self.model(inputs)
        if self.model.is_discrete:
            return (policy.probs * action_values(inputs)).sum(1), policy.entropy()
        actions, log_probs = policy.rsample(batch.randn(self.model.action_size))
        return action_values(inputs, actions), -log_probs

    def target_values(self, inputs: Inputs, actions: Tensor | None = None) -> Tensor:
        values: Tensor = self.target_critics(inputs, actions)
        if count := self.config.sampled_critics:
            values = values.index_select(0, torch.rand(len(values), device=values.device).argsort()[:count])
        return values.amin(0)

    def policy_values(self, inputs: Inputs, actions: Tensor | None = None) -> Tensor:
        values = self.critics.evaluate(inputs, actions)
        return values.amin(0) if self.config.policy_value == "min" else values.mean(0)
