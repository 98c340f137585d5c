"""Phasic policy gradient (Cobbe et al., 2020, arXiv:2009.04416).

The policy phase is PPO, in which the critic's loss leaves the policy's layers alone. Every so often, an auxiliary phase
teaches those layers to predict the returns, and holds the policy's outputs where they were.
"""

from torch import nn

from trouper import Metrics, Minibatch, Rollout, RolloutBuffer, compiled, mean_metrics, scheduled
from trouper.algorithms import PpgConfig
from trouper.losses import approximate_kl, clipped_surrogate_loss, gae
from trouper.networks import ActorCritic, Target
from trouper.optim import Adam


class Ppg:
    def __init__(self, model: ActorCritic, config: PpgConfig) -> None:
        self.model, self.config = model, config
        self.auxiliary_head = nn.Linear(model.policy_hidden_size, 1).to(model.device)
        self.old_model, self.buffer = Target(model), RolloutBuffer(model)
        self.optimizer = Adam(model, config.lr, {model.critic: config.critic_lr}, **config.adam)
        networks = [model, self.auxiliary_head]
        self.auxiliary_optimizer = Adam(networks, config.lr, {model.critic: config.critic_lr}, **config.adam)

    def update(self, rollout: Rollout) -> Metrics:
        """Learns from one round's steps, and at every `policy_rounds` rounds, from all of those again."""
        model, config = self.model, self.config
        values, next_values = rollout.values()
        advantages = gae(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, config.gamma, config.gae_lambda
        )
        returns = values + advantages
        columns = {"advantages": rollout.standardize(advantages), "targets": model.fit_values(returns, rollout.valid)}
        steps = [
            self.policy_step(batch)
            for _ in range(config.epochs)
            for batch in rollout.minibatches(config.minibatches, **columns)
        ]
        metrics = mean_metrics(steps) | {"explained_variance": rollout.explained_variance(values, returns)}

        self.buffer.add(rollout, returns=returns)
        auxiliary_steps = []
        if len(self.buffer) >= config.policy_rounds:
            self.old_model.update(1.0)
            for _ in range(config.auxiliary_epochs):
                auxiliary_steps += [self.auxiliary_step(batch) for batch in self.buffer.minibatches(config.minibatches)]
            self.buffer.clear()
            metrics |= mean_metrics(auxiliary_steps)
        return metrics | {"updates": len(steps) + len(auxiliary_steps), "lr": self.optimizer.lr}

    @compiled
    def policy_step(self, batch: Minibatch) -> Metrics:
        """Takes one gradient step of the policy phase."""
        model, config = self.model, self.config
        features = model.features(batch.inputs)
        policy = model.to_distribution(model.policy(features), batch.inputs.mask)
        log_ratios = policy.log_prob(batch.actions) - batch.log_probs
        policy_loss = batch.mean(clipped_surrogate_loss(log_ratios, batch.advantages, scheduled(config.clip)))
        value_loss = batch.mean((model.predict_values(features.detach(), batch.inputs) - batch.targets).square())
        entropy = batch.mean(policy.entropy())
        loss = policy_loss + config.value_weight * value_loss - scheduled(config.entropy_weight) * entropy
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": batch.mean(approximate_kl(log_ratios)),
            "grad_norm": self.optimizer.step(loss),
        }

    @compiled
    def auxiliary_step(self, batch: Minibatch) -> Metrics:
        """Takes one gradient step of the auxiliary phase, in which the critic learns further too."""
        model, config = self.model, self.config
        features, targets = model.features(batch.inputs), model.normalize_values(batch.returns)
        policy = model.to_distribution(model.policy(features), batch.inputs.mask)
        clone_kl = batch.mean(self.old_model.network.distribution(batch.inputs).kl(policy))
        auxiliary_loss = batch.mean((self.auxiliary_head(model.policy_hidden(features)).squeeze(1) - targets).square())
        value_loss = batch.mean((model.predict_values(features.detach(), batch.inputs) - targets).square())
        self.auxiliary_optimizer.step(
            config.value_weight * (auxiliary_loss + value_loss) + config.clone_weight * clone_kl
        )
        return {"auxiliary_loss": auxiliary_loss, "clone_kl": clone_kl}
