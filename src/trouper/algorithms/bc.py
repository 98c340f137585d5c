"""Behaviour cloning: the policy learns to take the dataset's actions."""

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import BcConfig
from trouper.losses import imitation_loss
from trouper.networks import PolicyModel
from trouper.optim import Adam


class Bc:
    def __init__(self, model: PolicyModel, config: BcConfig) -> None:
        self.model, self.config = model, config
        self.policy_optimizer = Adam(model, config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step. With prioritised replay, a sample's loss sets its priority."""
        losses = imitation_loss(self.model(batch.inputs), batch.actions)
        loss = batch.mean(losses)
        return {
            "td_errors": losses,
            "policy_loss": loss,
            "policy_grad_norm": self.policy_optimizer.step(loss),
            "lr": self.policy_optimizer.lr,
        }
