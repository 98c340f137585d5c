"""From the gradients of an actor-critic's outputs to those of its parameters."""

from torch import Tensor

from trouper.algorithms.lanes import Lanes
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.trunk import Trunk
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.passes import Pass
from trouper.networks.scores import PolicyGradient


class Backward:
    """`policy` and `critic` may run at once. Each gives its features' gradient, for the `trunk`."""

    def __init__(self, model: ActorCritic, optimiser: FlatAdam, lanes: Lanes) -> None:
        self.trunk = Trunk(model, optimiser, lanes)
        self._policy, self._critic = (optimiser.gradients(mlp.in_order) for mlp in (model.policy, model.critic))
        self._log_std = optimiser.gradients([] if model.log_std is None else [model.log_std])
        self._columns = slice(None) if self.trunk.learns else None

    def policy(self, run: Pass, gradient: PolicyGradient) -> Tensor:
        if gradient.of_log_std is not None:
            self._log_std[0].copy_(gradient.of_log_std)
        return run.backward(gradient.of_outputs, self._policy, self._columns)

    def critic(self, run: Pass, of_predictions: Tensor) -> Tensor:
        return run.backward(of_predictions[:, None], self._critic, self._columns)
