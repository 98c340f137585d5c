"""TD3+BC (Fujimoto and Gu, 2021, arXiv:2106.06860): TD3 whose policy also stays near the dataset's actions."""

import torch

from trouper import Metrics, Transitions, compiled, mean_over_learners
from trouper.algorithms import Td3BcConfig
from trouper.networks import Critics, PolicyModel, Target
from trouper.optim import Adam


class Td3Bc:
    def __init__(self, model: PolicyModel, config: Td3BcConfig) -> None:
        self.model, self.config = model, config
        self.critics = Critics(model, config.critics, layer_norm=config.layer_norm)
        self.target_policy, self.target_critics = Target(model), Target(self.critics)
        self.policy_optimizer = Adam(model, config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step for the critics, and at every `policy_delay` updates, one for the policy."""
        config = self.config
        with torch.no_grad():
            noise = config.target_noise * batch.randn(self.model.action_size)
            noise = noise.clamp(-config.target_noise_clip, config.target_noise_clip)
            next_actions = (self.target_policy(batch.next_inputs).mode() + noise).clamp(-1, 1)
            targets = batch.rewards + batch.discounts * self.target_critics(batch.next_inputs, next_actions).amin(0)
        values = self.critics(batch.inputs, batch.actions)  # [critics, N]
        errors = values - targets
        value_loss = batch.mean(errors.square().mean(0))
        metrics: Metrics = {"td_errors": errors.abs().mean(0), "value_loss": value_loss, "q_value": values.mean()}

        # Both gradients are taken at the same parameters, so a spare CPU can work on one beside the other.
        if batch.every(config.policy_delay):
            actions = self.model(batch.inputs).mode()
            policy_values = self.critics.evaluate(batch.inputs, actions)[0]
            # Dividing by the values' size balances the two terms, whatever the scale of the rewards.
            size = mean_over_learners(policy_values.abs().mean()).clamp(min=1e-8)
            cloning_loss = (actions - batch.actions).square().mean()
            policy_loss = cloning_loss - config.q_weight * policy_values.mean() / size
            metrics["policy_grad_norm"] = self.policy_optimizer.step(policy_loss)
            metrics |= {"policy_loss": policy_loss, "cloning_loss": cloning_loss}
        metrics["grad_norm"] = self.critic_optimizer.step(value_loss)
        if batch.every(config.target_interval):
            self.target_policy.update(config.tau)
            self.target_critics.update(config.tau)
        return metrics | {"lr": self.policy_optimizer.lr}
