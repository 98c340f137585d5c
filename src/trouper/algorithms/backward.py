"""From the gradients of an actor-critic's outputs to those of its parameters."""

from collections.abc import Sequence

from torch import Tensor

from trouper.algorithms.optimiser import FlatAdam
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.mlp import Pass
from trouper.networks.scores import PolicyGradient


class Backward:
    """`policy` and `critic` may run at once. Each gives its features' gradient, which `trunk` then takes."""

    def __init__(self, model: ActorCritic, optimiser: FlatAdam) -> None:
        self._optimiser, log_std = optimiser, [] if model.log_std is None else [model.log_std]
        self._policy, self._critic = (optimiser.gradients(mlp.in_order) for mlp in (model.policy, model.critic))
        self._log_std = optimiser.gradients(log_std)
        heads = {*model.policy.in_order, *model.critic.in_order, *log_std}
        self._trunk = [p for p in model.parameters() if p.requires_grad and p not in heads]
        self._columns = slice(None) if self._trunk else None

    def policy(self, run: Pass, gradient: PolicyGradient) -> Tensor:
        if gradient.of_log_std is not None:
            self._log_std[0].copy_(gradient.of_log_std)
        return run.backward(gradient.of_outputs, self._policy, self._columns)

    def critic(self, run: Pass, of_predictions: Tensor) -> Tensor:
        return run.backward(of_predictions[:, None], self._critic, self._columns)

    def trunk(self, features: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Only encoders and the memory need autograd."""
        if learned := [pair for pair in zip(features, gradients, strict=True) if pair[0].requires_grad]:
            self._optimiser.differentiate([own for own, _ in learned], self._trunk, [own for _, own in learned])
