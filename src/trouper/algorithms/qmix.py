"""QMIX (Rashid et al., 2018, arXiv:1803.11485).

A team's value is a function of its agents' utilities that depends on the state, and that never falls as one of them
rises. So the team's best joint action is made of each agent's own best, which it can find without the state.
"""

import torch
from torch import Tensor, nn

from trouper import JointTransitions, Metrics, compiled, scheduled
from trouper.algorithms import QmixConfig
from trouper.networks import Inputs, Mlp, Target, TeamModel
from trouper.optim import Adam


class Mixer(nn.Module):
    """A network with one hidden layer, whose weights come from hypernetworks of the state and are never negative."""

    def __init__(self, model: TeamModel, config: QmixConfig) -> None:
        super().__init__()
        self.encoder, agents = model.new_encoder(), len(model.agents)
        state, hidden, size = self.encoder.width, config.hypernetwork_size, config.mixing_size
        self.first_weights = Mlp((state, hidden, agents * size), "relu")
        self.first_biases = Mlp((state, size))
        self.last_weights = Mlp((state, hidden, size), "relu")
        self.last_bias = Mlp((state, size, 1), "relu")

    def forward(self, utilities: Tensor, states: Inputs) -> Tensor:
        """Maps utilities [N, agents] to the team's values [N]."""
        features = self.encoder(states)
        weights = self.first_weights(features).abs().unflatten(1, (utilities.shape[1], -1))
        hidden = nn.functional.elu((utilities[:, :, None] * weights).sum(1) + self.first_biases(features))
        values: Tensor = (hidden * self.last_weights(features).abs()).sum(1) + self.last_bias(features).squeeze(1)
        return values


class Qmix:
    """Each agent's policy is a Q-network, so calling the model gives a list of `ActionValues`."""

    def __init__(self, model: TeamModel, config: QmixConfig) -> None:
        self.model, self.config = model, config
        self.mixer = Mixer(model, config).to(model.device)
        self.target, self.target_mixer = Target(model), Target(self.mixer)
        self.optimizer = Adam([model, self.mixer], config.lr, **config.adam)

    @compiled
    def update(self, batch: JointTransitions) -> Metrics:
        """Takes one gradient step, with the targets of double Q-learning."""
        team = batch.team
        with torch.no_grad():
            pairs = zip(self.target(batch.next_inputs), self.model(batch.next_inputs), strict=True)
            next_utilities = torch.stack([target.value(online.mode()) for target, online in pairs], 1)  # [N, agents]
            next_values = self.target_mixer(next_utilities * batch.next_acting, team.next_inputs)
            targets = team.rewards + team.discounts * next_values
        taken = zip(self.model(batch.inputs), batch.agents, strict=True)
        utilities = torch.stack([q.value(agent.actions) for q, agent in taken], 1)
        values = self.mixer(utilities * batch.acting, team.inputs)
        loss = team.mean((values - targets).square())

        grad_norm = self.optimizer.step(loss)
        if team.every(self.config.target_interval):
            self.target.update(self.config.tau)
            self.target_mixer.update(self.config.tau)
        return {
            "td_errors": (values - targets).abs(),
            "value_loss": loss,
            "q_value": values.mean(),
            "grad_norm": grad_norm,
            "epsilon": scheduled(self.config.epsilon),
            "lr": self.optimizer.lr,
        }
