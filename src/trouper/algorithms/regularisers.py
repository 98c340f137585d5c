"""PPO's optional losses on the policy's outputs."""

import torch
from torch import Tensor

from trouper.algorithms.base import Metrics
from trouper.algorithms.magnet import Magnet
from trouper.algorithms.settings.on_policy import PpoSettings
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.distributions import barriers
from trouper.networks.scores import PolicyGradient

_SOFT_BOUND = 1.1  # rl_games', a little outside the actions' own


def bounds_losses(means: Tensor) -> Tensor:
    """A mean far outside the bounds gives the same clipped action whatever the noise, and so stops learning."""
    return (means.abs() - _SOFT_BOUND).clamp(min=0).square().sum(1)


class Regularisers:
    def __init__(self, model: ActorCritic, settings: PpoSettings) -> None:
        self._model, self._settings, barrier = model, settings, settings.barrier_weight
        self.magnet = Magnet(model, settings.magnet_steps) if settings.magnet_weight else None
        self._barred = sum(model.spaces.action.sizes) if barrier.start or barrier.end else 0  # options
        self._bounded = len(model.log_std) if settings.bounds_weight and model.log_std is not None else 0  # dimensions
        self.wanted = bool(self.magnet or self._barred or self._bounded)

    def differentiate(
        self, outputs: Tensor, of_magnet: Tensor | None, mask: Tensor | None, shares: Tensor, barrier_weight: Tensor
    ) -> tuple[PolicyGradient, Metrics]:
        settings, terms = self._settings, dict[str, tuple[Tensor | float, Tensor]]()
        with torch.set_grad_enabled(True):
            outputs = outputs.detach().requires_grad_()
            if self.magnet and of_magnet is not None:
                terms["magnet_kl"] = settings.magnet_weight, shares @ self.magnet.divergences(outputs, of_magnet, mask)
            if self._barred:
                terms["barrier_kl"] = barrier_weight, shares @ barriers(outputs, mask, self._model.table, self._barred)
            if self._bounded:
                terms["bounds_loss"] = settings.bounds_weight, shares @ bounds_losses(outputs[:, -self._bounded :])
            loss = torch.stack([term * weight for weight, term in terms.values()]).sum()
        metrics = {name: term.detach() for name, (_, term) in terms.items()}
        return PolicyGradient.by_autograd(loss, outputs, self._model.log_std), metrics
