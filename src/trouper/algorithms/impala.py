"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561): one pass over each trajectory, corrected by V-trace."""

from trouper import Metrics, Rollout, compiled, mean_metrics, scheduled
from trouper.algorithms import ImpalaConfig
from trouper.losses import approximate_kl, vtrace
from trouper.networks import ActorCritic
from trouper.optim import Adam


class Impala:
    def __init__(self, model: ActorCritic, config: ImpalaConfig) -> None:
        self.model, self.config = model, config
        self.optimizer = Adam(model, config.lr, {model.critic: config.critic_lr}, **config.adam)

    def update(self, rollout: Rollout) -> Metrics:
        """Learns from one round's steps."""
        steps = [self.step(batch) for batch in rollout.split(self.config.minibatches)]
        return mean_metrics(steps) | {"updates": len(steps), "lr": self.optimizer.lr}

    @compiled
    def step(self, batch: Rollout) -> Metrics:
        """Takes one gradient step on some whole trajectories."""
        model, config = self.model, self.config
        log_probs, entropies, values, next_values = batch.evaluate()
        log_ratios = log_probs - batch.log_probs
        returns, advantages = vtrace(
            batch.rewards,
            values,
            next_values,
            batch.terminated,
            batch.truncated,
            log_ratios,
            config.gamma,
            config.vtrace_lambda,
            config.rho_clip,
            config.c_clip,
        )
        # Both losses are in the critic's normalised units, so that their weights suit any scale of reward.
        predictions = model.normalize_values(values)
        targets = model.fit_values(returns, batch.valid)
        policy_loss = -batch.mean(log_probs * (advantages / model.value_scale))
        value_loss = batch.mean((predictions - targets).square())
        entropy = batch.mean(entropies)
        loss = policy_loss + config.value_weight * value_loss - scheduled(config.entropy_weight) * entropy
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "kl": batch.mean(approximate_kl(log_ratios)),
            "explained_variance": batch.explained_variance(values, returns),
            "grad_norm": self.optimizer.step(loss),
        }
