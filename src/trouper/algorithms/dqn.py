"""DQN (Mnih et al., 2015), with double Q (arXiv:1509.06461), duelling (1511.06581) and C51 (1707.06887)."""

import torch

from trouper import Metrics, Transitions, compiled, scheduled
from trouper.algorithms import DqnConfig
from trouper.losses import project
from trouper.networks import PolicyModel, Target
from trouper.optim import Adam


class Dqn:
    """The model is the Q-network, so calling it gives `ActionValues`."""

    def __init__(self, model: PolicyModel, config: DqnConfig) -> None:
        self.model, self.config = model, config
        self.target = Target(model)
        self.optimizer = Adam(model, config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step."""
        config, metrics = self.config, Metrics()
        with torch.no_grad():
            next_q = self.target(batch.next_inputs)
            next_actions = (self.model(batch.next_inputs) if config.double else next_q).mode()
        q = self.model(batch.inputs)
        values = q.value(batch.actions)

        if config.distributional:
            support, probabilities = q.support, next_q.return_logits(next_actions).softmax(1)
            returns = batch.rewards[:, None] + batch.discounts[:, None] * support
            target_probabilities = project(probabilities, returns, support[0], support[-1])
            losses = -(target_probabilities * q.return_logits(batch.actions).log_softmax(1)).sum(1)
            targets = (target_probabilities * support).sum(1)
            margin = 1e-4 * (support[-1] - support[0])  # for rounding, where it ends exactly at the largest return
            outside = (returns < support[0] - margin) | (returns > support[-1] + margin)
            metrics["outside_support"] = (probabilities * outside).sum(1).mean()
        else:
            targets = batch.rewards + batch.discounts * next_q.value(next_actions)
            # The minimum of Huber's loss would not be the expected return where outcomes are rare and large.
            losses = (values - targets).square()
        loss = batch.mean(losses)

        grad_norm = self.optimizer.step(loss)
        if batch.every(config.target_interval):
            self.target.update(config.tau)
        return metrics | {
            "td_errors": (values - targets).abs(),
            "value_loss": loss,
            "q_value": values.mean(),
            "grad_norm": grad_norm,
            "epsilon": scheduled(config.epsilon),
            "lr": self.optimizer.lr,
        }
