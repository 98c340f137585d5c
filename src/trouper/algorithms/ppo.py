"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

from typing import Any

import torch
from torch import Tensor

from trouper import Metrics, Minibatch, Rollout, Symmetry, compiled, mean_metrics, mean_over_learners, scheduled
from trouper.algorithms import PpoConfig
from trouper.losses import approximate_kl, bounds_loss, clipped_value_loss, gae
from trouper.networks import ActorCritic, PolicyAverage
from trouper.optim import Adam


class Ppo:
    def __init__(self, model: ActorCritic, config: PpoConfig, symmetry: Symmetry | None = None) -> None:
        self.model, self.config, self.symmetry = model, config, symmetry
        self.adaptive_lr = torch.full((), config.lr.start, device=model.device)
        lr = self.adaptive_lr if config.adaptive_kl else config.lr
        self.optimizer = Adam(model, lr, {model.critic: config.critic_lr}, **config.adam)
        self.magnet = PolicyAverage(model, config.magnet_steps) if config.magnet_weight else None
        # For the early stop. As tensors, they let a GPU decide without waiting for the host.
        self.steps_taken = torch.zeros((), device=model.device)
        self.stopped = torch.zeros((), dtype=torch.bool, device=model.device)

    def update(self, rollout: Rollout) -> Metrics:
        """Learns from one round's steps."""
        model, config = self.model, self.config
        values, next_values = rollout.values()
        advantages = gae(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, config.gamma, config.gae_lambda
        )
        returns = values + advantages
        if config.normalize_advantages:
            advantages = rollout.standardize(advantages)
        old_values = model.normalize_values(values)
        targets = model.fit_values(returns, rollout.valid)
        if self.magnet:
            self.magnet.update(rollout.env_steps)

        self.steps_taken.zero_()
        self.stopped.zero_()
        columns: dict[str, Any] = {"advantages": advantages, "targets": targets, "old_values": old_values}
        if self.symmetry:
            columns |= self.symmetry.columns(rollout)
        steps, counted = list[Metrics](), list[Tensor]()
        for _ in range(config.epochs):
            first = len(steps)
            for batch in rollout.minibatches(config.minibatches, **columns):
                if self.stopped.is_cpu and self.stopped:  # A GPU goes on instead, with steps that change nothing.
                    break
                counted.append(~self.stopped)
                steps.append(self.step(batch))
            if config.adaptive_kl and len(steps) > first:
                kl = mean_over_learners(torch.as_tensor(mean_metrics(steps[first:], counted[first:])["kl"]))
                adapted = adapt_rate(self.adaptive_lr, kl, config.adaptive_kl)
                self.adaptive_lr.copy_(torch.where(counted[first], adapted, self.adaptive_lr))
        return mean_metrics(steps, counted) | {
            "updates": self.steps_taken,
            "lr": self.optimizer.lr,
            "explained_variance": rollout.explained_variance(values, returns),
        }

    def loss(self, batch: Minibatch) -> tuple[Tensor, dict[str, Any]]:
        """Gives the loss of one minibatch, and its parts to log."""
        config, clip = self.config, scheduled(self.config.clip)
        policy, values, _features = self.model(batch.inputs)

        log_ratios = policy.log_prob(self.perturbed(batch.actions)) - batch.log_probs
        ratios = log_ratios.exp()
        clipped_ratios = ratios.clamp(1 - clip, 1 + clip)
        policy_loss = -batch.mean(torch.minimum(ratios * batch.advantages, clipped_ratios * batch.advantages))
        if config.value_clip:
            value_loss = batch.mean(clipped_value_loss(values, batch.old_values, batch.targets, config.value_clip))
        else:
            value_loss = batch.mean((values - batch.targets).square())
        entropy = batch.mean(policy.entropy())
        loss = policy_loss + config.value_weight * value_loss - scheduled(config.entropy_weight) * entropy
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": batch.mean(approximate_kl(log_ratios)),
            "clip_fraction": batch.mean((ratios != clipped_ratios).float()),
        }

        # These terms are off by default.
        options = sum(self.model.spaces.action.sizes)
        dimensions = self.model.action_size - options
        if config.bounds_weight and dimensions:
            metrics["bounds_loss"] = batch.mean(bounds_loss(policy.mode()[:, -dimensions:]))
            loss = loss + config.bounds_weight * metrics["bounds_loss"]
        if config.barrier_weight.is_ever_nonzero and options:
            metrics["barrier_kl"] = batch.mean(policy.kl_from_uniform())
            loss = loss + scheduled(config.barrier_weight) * metrics["barrier_kl"]
        if self.magnet:
            metrics["magnet_kl"] = batch.mean(policy.kl(self.magnet(batch.inputs)))
            loss = loss + config.magnet_weight * metrics["magnet_kl"]
        return loss, metrics

    def symmetric_loss(self, batch: Minibatch, symmetry: Symmetry) -> tuple[Tensor, dict[str, Any]]:
        """Gives the loss with the steps' mirror images."""
        loss, metrics = self.loss(symmetry.augmented(batch) if self.config.augment else batch)
        if self.config.augment:
            with torch.no_grad():  # No actor played the mirror images, so their ratios don't show how far it has moved.
                log_ratios = self.model.distribution(batch.inputs).log_prob(batch.actions) - batch.log_probs
                metrics["kl"] = batch.mean(approximate_kl(log_ratios))
        if self.config.mirror_weight:
            metrics["mirror_loss"] = symmetry.loss(batch)
            loss = loss + self.config.mirror_weight * metrics["mirror_loss"]
        return loss, metrics

    def perturbed(self, actions: Tensor) -> Tensor:
        """Applies RPO (Rahman and Xue, 2022, arXiv:2212.07536). Noise on a Box action is noise on its mean."""
        choices = len(self.model.spaces.action.sizes)
        if not self.config.rpo_alpha or self.model.is_discrete:
            return actions
        noise = self.config.rpo_alpha * (2 * torch.rand_like(actions[:, choices:]) - 1)
        return torch.cat([actions[:, :choices], actions[:, choices:] + noise], 1)

    @compiled
    def step(self, batch: Minibatch) -> dict[str, Any]:
        """Takes one gradient step, unless the round has stopped early."""
        loss, metrics = self.symmetric_loss(batch, self.symmetry) if self.symmetry else self.loss(batch)
        if self.config.target_kl:
            # The first step always counts, or a lagging actor could stop all learning.
            self.stopped |= (mean_over_learners(metrics["kl"]) > self.config.target_kl) & (self.steps_taken > 0)
        metrics["grad_norm"] = self.optimizer.step(loss, skip=self.stopped)
        self.steps_taken += ~self.stopped
        return metrics


def adapt_rate(lr: Tensor, kl: Tensor, wanted_kl: float) -> Tensor:
    """Applies rl_games' rule: slow down above twice the wanted KL, and speed up below half of it."""
    quicker = torch.where(kl < wanted_kl / 2, (lr * 1.5).clamp(max=1e-2), lr)
    return torch.where(kl > 2 * wanted_kl, (lr / 1.5).clamp(min=1e-6), quicker)
