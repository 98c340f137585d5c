"""Value decomposition networks (Sunehag et al., 2017, arXiv:1706.05296): a team's value is the sum of its agents'."""

import torch

from trouper import JointTransitions, Metrics, compiled, scheduled
from trouper.algorithms import VdnConfig
from trouper.networks import Target, TeamModel
from trouper.optim import Adam


class Vdn:
    """Each agent's policy is a Q-network, so calling the model gives a list of `ActionValues`."""

    def __init__(self, model: TeamModel, config: VdnConfig) -> None:
        self.model, self.config = model, config
        self.target = Target(model)
        self.optimizer = Adam(model, config.lr, **config.adam)

    @compiled
    def update(self, batch: JointTransitions) -> Metrics:
        """Takes one gradient step, with the targets of double Q-learning."""
        team = batch.team
        with torch.no_grad():
            pairs = zip(self.target(batch.next_inputs), self.model(batch.next_inputs), strict=True)
            next_utilities = torch.stack([target.value(online.mode()) for target, online in pairs], 1)  # [N, agents]
            targets = team.rewards + team.discounts * (next_utilities * batch.next_acting).sum(1)
        taken = zip(self.model(batch.inputs), batch.agents, strict=True)
        utilities = torch.stack([q.value(agent.actions) for q, agent in taken], 1)
        values = (utilities * batch.acting).sum(1)
        loss = team.mean((values - targets).square())

        grad_norm = self.optimizer.step(loss)
        if team.every(self.config.target_interval):
            self.target.update(self.config.tau)
        return {
            "td_errors": (values - targets).abs(),
            "value_loss": loss,
            "q_value": values.mean(),
            "grad_norm": grad_norm,
            "epsilon": scheduled(self.config.epsilon),
            "lr": self.optimizer.lr,
        }
