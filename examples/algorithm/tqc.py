"""Truncated quantile critics (Kuznetsov et al., 2020, arXiv:2005.04269), for Box actions."""

from typing import Self

import torch
from pydantic import model_validator
from torch import nn

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import Count, CriticsConfig, Retunable, ShapesNetworks, Whole
from trouper.losses import quantile_huber_loss
from trouper.networks import Critics, PolicyModel, Target
from trouper.optim import Adam


class TqcConfig(CriticsConfig):
    # Each critic predicts this many quantiles of the return.
    quantiles: ShapesNetworks[Count] = 25
    # The targets leave out this many of the highest quantiles for each critic, which offsets overestimation.
    dropped_quantiles: Retunable[Whole] = 2
    # The temperature is tuned towards this entropy, which is minus the number of action dimensions by default.
    target_entropy: Retunable[float | None] = None

    @model_validator(mode="after")
    def keep_a_quantile(self) -> Self:
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError("dropped_quantiles must be less than quantiles")
        return self


class Tqc:
    def __init__(self, model: PolicyModel, config: TqcConfig) -> None:
        if model.is_discrete:
            raise ValueError("TQC needs Box actions")
        self.model, self.config = model, config
        self.critics = Critics(model, config.critics, outputs=config.quantiles, layer_norm=config.layer_norm)
        self.target_critics = Target(self.critics)
        self.log_temperature = nn.Parameter(torch.zeros((), device=model.device))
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
        entropy = -log_probs.detach().mean()
        target_entropy = -model.action_size if config.target_entropy is None else config.target_entropy
        temperature_loss = self.log_temperature * (entropy - target_entropy)

        # The policy is stepped first, because its loss depends on the critics.
        self.policy_optimizer.step(policy_loss + temperature_loss)
        self.critic_optimizer.step(value_loss)
        if batch.every(config.target_interval):
            self.target_critics.update(config.tau)
        return {
            "td_errors": (quantiles.mean(2) - targets.mean(1)).abs().mean(0),
            "value_loss": value_loss,
            "q_value": quantiles.mean(),
            "policy_loss": policy_loss,
            "entropy": entropy,
            "temperature": temperature,
        }
