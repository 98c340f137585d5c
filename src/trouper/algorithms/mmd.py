"""Magnetic mirror descent (Sokota et al., 2023, arXiv:2206.05825), with a critic of action values.

It is for self-play, where plain policy gradients circle the equilibrium. A pull towards a slow average of the policy,
the magnet, damps that. The critic takes the noise of the sampled actions out of both the returns and the gradient.
"""

from typing import cast

import torch
from torch import Tensor

from trouper import Metrics, Minibatch, Rollout, compiled, mean_metrics, scheduled
from trouper.algorithms import MmdConfig
from trouper.distributions import Categorical
from trouper.losses import approximate_kl, gae
from trouper.networks import ActorCritic, Inputs, PolicyAverage
from trouper.optim import Adam

MOST_RATIO = 10  # of an action's probability now to that under the weights that acted


class Mmd:
    def __init__(self, model: ActorCritic, config: MmdConfig) -> None:
        self.model, self.config = model, config
        self.optimizer = Adam(model, config.lr, {model.critic: config.critic_lr}, **config.adam)
        self.magnet = PolicyAverage(model, config.magnet_steps)

    def update(self, rollout: Rollout) -> Metrics:
        """Learns from one round's steps."""
        model, config = self.model, self.config
        before, after = rollout.before_and_after(self.estimates)
        taken, next_values = before.gather(2, rollout.actions[..., None]).squeeze(2), after[..., -1]
        # With the taken actions' values in place of the states', GAE's sum is that of expected SARSA(lambda).
        returns = taken + gae(
            rollout.rewards, taken, next_values, rollout.terminated, rollout.truncated, config.gamma, config.gae_lambda
        )
        targets = model.fit_values(returns, rollout.valid)
        self.magnet.update(rollout.env_steps)
        steps = [
            self.step(batch)
            for _ in range(config.epochs)
            for batch in rollout.minibatches(config.minibatches, targets=targets)
        ]
        return mean_metrics(steps) | {
            "updates": len(steps),
            "lr": self.optimizer.lr,
            "explained_variance": rollout.explained_variance(taken, returns),
        }

    def predict(self, inputs: Inputs) -> tuple[Categorical, Tensor]:
        """Gives the policy, and the normalised value of every action as [N, options]."""
        features = self.model.features(inputs)
        return Categorical(self.model.policy(features), inputs.mask), self.model.run_critic(features, inputs)

    def estimates(self, inputs: Inputs) -> Tensor:
        """Gives the value of every action, and in a last column their mean under the policy."""
        policy, q = self.predict(inputs)
        return self.model.denormalize_values(torch.cat([q, (policy.probs * q).sum(1, keepdim=True)], 1))

    def loss(self, batch: Minibatch) -> tuple[Tensor, Metrics]:
        """Gives the loss of one minibatch, and its parts to log."""
        config, (policy, q) = self.config, self.predict(batch.inputs)
        magnet = cast(Categorical, self.magnet(batch.inputs))
        errors = batch.targets - q.gather(1, batch.actions[:, None]).squeeze(1)
        log_ratios = policy.log_prob(batch.actions) - batch.log_probs
        # The critic rates all of the actions, and its error on the one that was taken corrects its bias.
        expected = (policy.probs * q.detach()).sum(1)
        correction = log_ratios.exp().clamp(max=MOST_RATIO) * errors.detach()
        metrics = {
            "policy_loss": -batch.mean(expected + correction),
            "value_loss": batch.mean(errors.square()),
            "entropy": batch.mean(policy.entropy()),
            "barrier_kl": batch.mean(policy.kl_from_uniform()),
            "magnet_kl": batch.mean(policy.kl(magnet)),
        }
        loss = (
            metrics["policy_loss"]
            + config.value_weight * metrics["value_loss"]
            - scheduled(config.entropy_weight) * metrics["entropy"]
            + scheduled(config.barrier_weight) * metrics["barrier_kl"]
            + config.magnet_weight * metrics["magnet_kl"]
        )
        return loss, {**metrics, "kl": batch.mean(approximate_kl(log_ratios))}

    @compiled
    def step(self, batch: Minibatch) -> Metrics:
        """Takes one gradient step."""
        loss, metrics = self.loss(batch)
        return metrics | {"grad_norm": self.optimizer.step(loss)}
