"""Parallelised Q-network (Gallici et al., 2024, arXiv:2407.04811).

It is Q-learning on each round's own steps, with no replay buffer and no target network. Layer normalisation keeps that
stable.
"""

from torch import Tensor

from trouper import Metrics, Minibatch, Rollout, compiled, mean_metrics, scheduled
from trouper.algorithms import PqnConfig
from trouper.distributions import ActionValues
from trouper.losses import gae
from trouper.networks import Inputs, PolicyModel
from trouper.optim import Adam


class Pqn:
    """The model is the Q-network, so calling it gives `ActionValues`."""

    def __init__(self, model: PolicyModel, config: PqnConfig) -> None:
        self.model, self.config = model, config
        self.optimizer = Adam(model, config.lr, **config.adam)

    def update(self, rollout: Rollout) -> Metrics:
        """Learns from one round's steps."""
        config = self.config
        values, next_values = rollout.before_and_after(self.best_values)
        # Peng's Q(lambda) return is the lambda-return of the best action's value, which GAE gives less that value.
        targets = values + gae(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, config.gamma, config.q_lambda
        )
        steps = [
            self.step(batch)
            for _ in range(config.epochs)
            for batch in rollout.minibatches(config.minibatches, targets=targets)
        ]
        metrics: Metrics = {"updates": len(steps), "epsilon": scheduled(config.epsilon), "lr": self.optimizer.lr}
        return mean_metrics(steps) | metrics

    def best_values(self, inputs: Inputs) -> Tensor:
        q: ActionValues = self.model(inputs)
        return q.value(q.mode())

    @compiled
    def step(self, batch: Minibatch) -> Metrics:
        """Takes one gradient step."""
        values = self.model(batch.inputs).value(batch.actions)
        loss = batch.mean((values - batch.targets).square())
        return {"value_loss": loss, "q_value": batch.mean(values), "grad_norm": self.optimizer.step(loss)}
