"""Soft actor-critic (Haarnoja et al., 2018, arXiv:1812.05905), and its Discrete form (arXiv:1910.07207)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import SacConfig
from trouper.networks import Critics, Inputs, PolicyModel, Target
from trouper.optim import Adam


class Sac:
    def __init__(self, model: PolicyModel, config: SacConfig) -> None:
        self.model, self.config = model, config
        self.critics = Critics(model, config.critics, layer_norm=config.layer_norm)
        self.target_critics = Target(self.critics)
        is_tuned = config.temperature == "auto"
        first = 0.0 if is_tuned else math.log(float(config.temperature))
        self.log_temperature = nn.Parameter(torch.full((), first, device=model.device), requires_grad=is_tuned)
        self.policy_optimizer = Adam([model, self.log_temperature], config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step for the policy and one for the critics."""
        temperature = self.log_temperature.detach().exp()

        with torch.no_grad():
            next_values, next_entropies = self.expected_values(self.target_critics, batch.next_inputs, batch)
            targets = batch.rewards + batch.discounts * (next_values + temperature * next_entropies)
        values = self.critics(batch.inputs, batch.actions)  # [critics, N]
        errors = values - targets
        value_loss = batch.mean(errors.square().mean(0))

        policy_values, entropies = self.expected_values(self.critics.evaluate, batch.inputs, batch)
        policy_loss = -(policy_values + temperature * entropies).mean()
        entropy = entropies.detach().mean()
        temperature_loss = self.log_temperature * (entropy - self.target_entropy(batch.inputs.mask))

        # Both gradients are taken at the same parameters, so a spare CPU can work on one beside the other.
        policy_grad_norm = self.policy_optimizer.step(policy_loss + temperature_loss)
        grad_norm = self.critic_optimizer.step(value_loss)
        if batch.every(self.config.target_interval):
            self.target_critics.update(self.config.tau)
        return {
            "td_errors": errors.abs().mean(0),
            "value_loss": value_loss,
            "q_value": values.mean(),
            "grad_norm": grad_norm,
            "policy_loss": policy_loss,
            "policy_grad_norm": policy_grad_norm,
            "entropy": entropy,
            "temperature": temperature,
            "lr": self.policy_optimizer.lr,
        }

    def expected_values(
        self, critics: Callable[..., Tensor], inputs: Inputs, batch: Transitions
    ) -> tuple[Tensor, Tensor]:
        """Gives the lowest critic's value of the policy's actions, and the policy's entropy, each as [N].

        They are exact for Discrete actions, and estimated from one sample for Box actions.
        """
        policy = self.model(inputs)
        if self.model.is_discrete:
            return (policy.probs * critics(inputs).amin(0)).sum(1), policy.entropy()
        actions, log_probs = policy.rsample(batch.randn(self.model.action_size))
        return critics(inputs, actions).amin(0), -log_probs

    def target_entropy(self, mask: Tensor | None) -> Tensor | float:
        """It is less where fewer actions are legal. A target out of reach would raise the temperature for ever."""
        wanted, options = float(self.config.target_entropy), self.model.action_size
        if mask is None or options == 1:
            return wanted
        return mask.float().sum(1).log().mean() * (wanted / math.log(options))
