"""DQN (Mnih et al., 2015), with the parts of Rainbow (Hessel et al., 2018, arXiv:1710.02298).

Its keys also give QR-DQN (Dabney et al., 2018, arXiv:1710.10044) and QDagger (Agarwal et al., 2022, arXiv:2206.01626).
"""

import torch
from torch import Tensor

from trouper import Metrics, Transitions, compiled, scheduled
from trouper.algorithms import DqnConfig
from trouper.distributions import ActionValues
from trouper.losses import project, quantile_huber_loss
from trouper.networks import PolicyModel, Target, Teacher
from trouper.optim import Adam


class Dqn:
    """The model is the Q-network, so calling it gives `ActionValues`. Any noisy layers draw new noise for each call."""

    def __init__(self, model: PolicyModel, config: DqnConfig, teacher: Teacher | None = None) -> None:
        self.model, self.config, self.teacher = model, config, teacher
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
        elif config.quantiles:
            returns = batch.rewards[:, None] + batch.discounts[:, None] * next_q.quantiles(next_actions)
            losses, targets = quantile_huber_loss(q.quantiles(batch.actions), returns), returns.mean(1)
        else:
            targets = batch.rewards + batch.discounts * next_q.value(next_actions)
            # The minimum of Huber's loss would not be the expected return where outcomes are rare and large.
            losses = (values - targets).square()
        loss = metrics["value_loss"] = batch.mean(losses)
        if self.teacher:
            divergence = metrics["teacher_kl"] = batch.mean(self.kl_from_teacher(self.teacher, q, batch))
            loss = loss + scheduled(config.teacher_weight) * divergence

        grad_norm = self.optimizer.step(loss)
        if batch.every(config.target_interval):
            self.target.update(config.tau)
        return metrics | {
            "td_errors": (values - targets).abs(),
            "q_value": values.mean(),
            "grad_norm": grad_norm,
            "epsilon": scheduled(config.epsilon),
            "lr": self.optimizer.lr,
        }

    def kl_from_teacher(self, teacher: Teacher, q: ActionValues, batch: Transitions) -> Tensor:
        """The teacher may have a policy, or action values that a softmax makes into one."""
        temperature, taught = self.config.teacher_temperature, teacher(batch.observations)
        taught = taught.softmax(temperature) if isinstance(taught, ActionValues) else taught
        return taught.kl(q.softmax(temperature))
