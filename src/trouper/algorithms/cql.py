"""Conservative Q-learning (Kumar et al., 2020, arXiv:2006.04779), in its form CQL(H).

It is SAC whose critics are pushed down on the actions that they rate highly, and up on those of the dataset.
"""

import math

import torch
from torch import Tensor

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import CqlConfig
from trouper.distributions import Categorical, Distribution
from trouper.losses import new_log_temperature, temperature_loss
from trouper.networks import Critics, PolicyModel, Target
from trouper.optim import Adam


class Cql:
    def __init__(self, model: PolicyModel, config: CqlConfig) -> None:
        self.model, self.config = model, config
        self.critics = Critics(model, config.critics, layer_norm=config.layer_norm)
        self.target_critics = Target(self.critics)
        self.target_entropy = config.entropy_for(model.spaces.action)
        self.log_temperature = new_log_temperature(config.temperature, model.device)
        self.policy_optimizer = Adam([model, self.log_temperature], config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step for the policy and one for the critics."""
        model, config, temperature = self.model, self.config, self.log_temperature.detach().exp()
        policy = model(batch.inputs)

        # As in the paper's code, the targets have no entropy bonus.
        with torch.no_grad():
            next_policy = model(batch.next_inputs)
            if model.is_discrete:
                next_values = (next_policy.probs * self.target_critics(batch.next_inputs).amin(0)).sum(1)
            else:
                next_actions, _ = next_policy.rsample(batch.randn(model.action_size))
                next_values = self.target_critics(batch.next_inputs, next_actions).amin(0)
        values = self.critics(batch.inputs, batch.actions)  # [critics, N]
        errors = values - (batch.rewards + batch.discounts * next_values)
        value_loss = batch.mean(errors.square().mean(0))
        penalty = batch.mean((self.soft_maximum(batch, policy, next_policy) - values).mean(0))

        if model.is_discrete:
            policy_values = (policy.probs * self.critics.evaluate(batch.inputs).amin(0)).sum(1)
            entropies = policy.entropy()
        else:
            actions, log_probs = policy.rsample(batch.randn(model.action_size))
            policy_values, entropies = self.critics.evaluate(batch.inputs, actions).amin(0), -log_probs
        policy_loss = -(policy_values + temperature * entropies).mean()
        tuning = temperature_loss(self.log_temperature, entropies, self.target_entropy, batch.inputs.mask)

        policy_grad_norm = self.policy_optimizer.step(policy_loss + tuning)
        grad_norm = self.critic_optimizer.step(0.5 * value_loss + config.penalty_weight * penalty)
        if batch.every(config.target_interval):
            self.target_critics.update(config.tau)
        return {
            "td_errors": errors.abs().mean(0),
            "value_loss": value_loss,
            "penalty": penalty,
            "q_value": values.mean(),
            "grad_norm": grad_norm,
            "policy_loss": policy_loss,
            "policy_grad_norm": policy_grad_norm,
            "entropy": entropies.mean(),
            "temperature": temperature,
            "lr": self.policy_optimizer.lr,
        }

    def soft_maximum(self, batch: Transitions, policy: Distribution, next_policy: Distribution) -> Tensor:
        """Gives the log of the sum of exp(value) over all actions, as [critics, N]. For Box, it is an estimate."""
        if self.model.is_discrete:
            each = [Categorical(values, batch.inputs.mask).logits for values in self.critics(batch.inputs)]
            return torch.stack(each).logsumexp(2)
        size, count = self.model.action_size, self.config.action_samples
        with torch.no_grad():
            samples = [own.rsample(batch.randn(size)) for own in (policy, next_policy) for _ in range(count)]
            uniform_log_density = torch.full_like(batch.rewards, -size * math.log(2))
            # The error function turns a normal number into a uniform one.
            samples += [((batch.randn(size) / math.sqrt(2)).erf(), uniform_log_density) for _ in range(count)]
            actions, log_densities = (torch.stack(column) for column in zip(*samples, strict=True))
        values: Tensor = self.critics(batch.inputs, actions)  # [critics, samples, N]
        return (values - log_densities).logsumexp(1) - math.log(len(samples))
