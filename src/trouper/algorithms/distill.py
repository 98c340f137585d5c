"""Distillation by DAgger (Ross et al., 2011, arXiv:1011.0686).

The student plays, and learns what the teacher would have done at each of the observations so far. So it learns to
recover from its own mistakes, which a dataset of the teacher's episodes never shows.
"""

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import DistillConfig
from trouper.distributions import Categorical
from trouper.losses import imitation_loss
from trouper.networks import PolicyModel, Teacher
from trouper.optim import Adam


class Distill:
    def __init__(self, model: PolicyModel, config: DistillConfig, teacher: Teacher) -> None:
        self.model, self.config, self.teacher = model, config, teacher
        self.policy_optimizer = Adam(model, config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step. With prioritised replay, a sample's loss sets its priority."""
        student, teacher = self.model(batch.inputs), self.teacher(batch.observations)
        if isinstance(student, Categorical) and isinstance(teacher, Categorical):
            losses = teacher.kl(student)
        else:
            losses = imitation_loss(student, self.teacher.actions(teacher))
        loss = batch.mean(losses)
        return {
            "td_errors": losses,
            "policy_loss": loss,
            "policy_grad_norm": self.policy_optimizer.step(loss),
            "lr": self.policy_optimizer.lr,
        }
