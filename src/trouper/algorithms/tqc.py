"""Truncated quantile critics (Kuznetsov et al., 2020, arXiv:2005.04269).

It is SAC whose critics predict quantiles of the return. Leaving the highest out of the targets offsets overestimation.
"""

import torch

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import TqcConfig
from trouper.losses import new_log_temperature, quantile_huber_loss, temperature_loss
from trouper.networks import Critics, PolicyModel, Target
from trouper.optim import Adam


class Tqc:
    def __init__(self, model: PolicyModel, config: TqcConfig) -> None:
        self.model, self.config = model, config
        self.critics = Critics(model, config.critics, outputs=config.quantiles, layer_norm=config.layer_norm)
        self.target_critics = Target(self.critics)
        self.target_entropy = config.entropy_for(model.spaces.action)
        self.log_temperature = new_log_temperature(config.temperature, model.device)
        self.policy_optimizer = Adam([model, self.log_temperature], config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step for the policy and one for the critics."""
        model, config = self.model, self.config
        temperature = self.log_temperature.detach().exp()

        with torch.no_grad():
            next_actions, next_log_probs = model(batch.next_inputs).rsample(batch.randn(model.action_size))
            # The quantiles of all the critics are pooled, from [critics, N, quantiles] to [N, critics * quantiles].
            pooled = self.target_critics(batch.next_inputs, next_actions).transpose(0, 1).flatten(1)
            kept = pooled.sort(1).values[:, : config.critics * (config.quantiles - config.dropped_quantiles)]
            soft_values = kept - temperature * next_log_probs[:, None]
            targets = batch.rewards[:, None] + batch.discounts[:, None] * soft_values
        quantiles = self.critics(batch.inputs, batch.actions)
        value_loss = batch.mean(quantile_huber_loss(quantiles, targets).mean(0))

        # The policy follows the mean of all the quantiles, with none dropped.
        actions, log_probs = model(batch.inputs).rsample(batch.randn(model.action_size))
        values = self.critics.evaluate(batch.inputs, actions).mean((0, 2))
        policy_loss = (temperature * log_probs - values).mean()
        tuning = temperature_loss(self.log_temperature, -log_probs, self.target_entropy)

        # The policy is stepped first, because its loss depends on the critics.
        policy_grad_norm = self.policy_optimizer.step(policy_loss + tuning)
        grad_norm = self.critic_optimizer.step(value_loss)
        if batch.every(config.target_interval):
            self.target_critics.update(config.tau)
        return {
            "td_errors": (quantiles.mean(2) - targets.mean(1)).abs().mean(0),
            "value_loss": value_loss,
            "q_value": quantiles.mean(),
            "grad_norm": grad_norm,
            "policy_loss": policy_loss,
            "policy_grad_norm": policy_grad_norm,
            "entropy": -log_probs.mean(),
            "temperature": temperature,
            "lr": self.policy_optimizer.lr,
        }
