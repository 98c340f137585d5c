"""CrossQ (Bhatt et al., 2024, arXiv:1902.05605): SAC with batch-normalised critics, and no target networks."""

import torch

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import CrossQConfig
from trouper.losses import new_log_temperature, temperature_loss
from trouper.networks import BatchNorm, Critics, Inputs, PolicyModel
from trouper.optim import Adam


class CrossQ:
    def __init__(self, model: PolicyModel, config: CrossQConfig) -> None:
        self.model, self.config = model, config
        self.critics = Critics(model, config.critics, batch_norm=True)
        for layer in self.critics.modules():
            if isinstance(layer, BatchNorm):
                layer.renorm_after = config.renorm_after
        self.target_entropy = config.entropy_for(model.spaces.action)
        self.log_temperature = new_log_temperature(config.temperature, model.device)
        self.policy_optimizer = Adam([model, self.log_temperature], config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step for the critics, and at every `policy_delay` updates, one for the policy."""
        model, config = self.model, self.config
        temperature = self.log_temperature.detach().exp()

        with torch.no_grad():
            next_actions, next_log_probs = model(batch.next_inputs).rsample(batch.randn(model.action_size))
        # One pass over both halves gives them the same batch statistics, which is what makes a target network needless.
        both = self.critics(Inputs.cat([batch.inputs, batch.next_inputs]), torch.cat([batch.actions, next_actions]))
        values, next_values = both.chunk(2, 1)  # each [critics, N]
        targets = batch.rewards + batch.discounts * (next_values.detach().amin(0) - temperature * next_log_probs)
        errors = values - targets
        value_loss = batch.mean(errors.square().mean(0))
        metrics: Metrics = {"td_errors": errors.abs().mean(0), "value_loss": value_loss, "q_value": values.mean()}
        metrics["grad_norm"] = self.critic_optimizer.step(value_loss)

        if batch.every(config.policy_delay):
            actions, log_probs = model(batch.inputs).rsample(batch.randn(model.action_size))
            policy_loss = (temperature * log_probs - self.critics.evaluate(batch.inputs, actions).amin(0)).mean()
            tuning = temperature_loss(self.log_temperature, -log_probs, self.target_entropy)
            metrics["policy_grad_norm"] = self.policy_optimizer.step(policy_loss + tuning)
            metrics |= {"policy_loss": policy_loss, "entropy": -log_probs.mean()}
        return metrics | {"temperature": temperature, "lr": self.policy_optimizer.lr}
