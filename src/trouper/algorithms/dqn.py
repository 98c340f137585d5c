"""DQN (Mnih et al., 2015), with double Q (arXiv:1509.06461), duelling (1511.06581) and C51 (1707.06887)."""

import torch
from torch import Tensor

from trouper.algorithms.base import Lesson
from trouper.algorithms.critics import Target
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.off_policy import DqnSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.maths.projection import project
from trouper.networks import distributions
from trouper.networks.encoder import Inputs
from trouper.networks.model import ActingModel
from trouper.networks.tower import Tower


class Dqn:
    def __init__(self, model: ActingModel, settings: DqnSettings, device: Device, team: Team) -> None:
        self._online, self._settings, self._head = Tower(model.encoder, model.policy), settings, model.head
        self._atoms, self._support = model.head.support, model.support
        self.noise_shape, self.intervals = (0, 0), (settings.target_interval,)
        self._target = Target(self._online, settings)
        self._optimiser = FlatAdam(self._online, settings.max_grad_norm, team, epsilon=1e-8)

    def update(self, batch: Minibatch, noise: Tensor, lr: Tensor, update: int) -> Lesson:
        with torch.no_grad():
            following = self._outputs(self._target.network, batch.next_inputs)
            judge = self._outputs(self._online, batch.next_inputs) if self._settings.double else following
            following = _of_actions(following, distributions.masked(self._means(judge), batch.next_mask).argmax(1))
        outputs = _of_actions(self._outputs(self._online, batch.inputs), batch.actions)
        losses, targets, metrics = (self._cross_entropies if self._atoms else self._squares)(outputs, following, batch)
        loss, values = losses @ batch.shares, self._means(outputs.detach())
        self._optimiser.differentiate(loss)
        norm = self._optimiser.step(lr)
        self._target.follow(update)
        metrics |= {"value_loss": loss.detach(), "q_value": values.mean(), "grad_norm": norm}
        return (values - targets).abs(), metrics

    def _outputs(self, network: Tower, inputs: Inputs) -> Tensor:
        return distributions.return_outputs(network(inputs), self._head)

    def _means(self, outputs: Tensor) -> Tensor:
        return distributions.expected_returns(outputs, self._support)

    def _squares(
        self, outputs: Tensor, following: Tensor, batch: Minibatch
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Not Huber's loss, whose minimum is not the expected return where outcomes are rare and large."""
        targets = torch.addcmul(batch.rewards, batch.discounts, following[:, 0])
        return (outputs[:, 0] - targets).square(), targets, {}

    def _cross_entropies(
        self, outputs: Tensor, following: Tensor, batch: Minibatch
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        low, high, probabilities = self._support[0], self._support[-1], following.softmax(1)
        returns = torch.addcmul(batch.rewards[:, None], batch.discounts[:, None], self._support)
        targets = project(probabilities, returns, low, high)
        margin = 1e-4 * (high - low)  # for rounding, where the support ends exactly at the largest return
        outside = (probabilities * ((returns < low - margin) | (returns > high + margin))).sum(1).mean()
        return -(targets * outputs.log_softmax(1)).sum(1), targets @ self._support, {"outside_support": outside}

    def state(self) -> State:
        return {"target": self._target.state(), "optimiser": self._optimiser.state()}

    def load(self, state: State) -> None:
        self._target.load(state["target"])
        self._optimiser.load(state["optimiser"])


def _of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    return outputs.gather(1, actions[:, None, None].expand(-1, 1, outputs.shape[2]))[:, 0]
