"""An actor-critic's log-probabilities and entropies, with their backward passes written out."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trouper.maths.fusion import ALL, SUM, fused
from trouper.networks import distributions
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.settings import ILLEGAL_LOGIT


class PolicyGradient(NamedTuple):
    of_outputs: Tensor
    of_log_std: Tensor | None

    def plus(self, other: "PolicyGradient") -> "PolicyGradient":
        first, second = self.of_log_std, other.of_log_std
        return PolicyGradient(
            self.of_outputs + other.of_outputs, None if first is None or second is None else first + second
        )

    @staticmethod
    def by_autograd(loss: Tensor, outputs: Tensor, log_std: Tensor | None) -> "PolicyGradient":
        found = torch.autograd.grad(loss, [outputs, *([] if log_std is None else [log_std])], materialize_grads=True)
        return PolicyGradient(found[0], None if log_std is None else found[1])


class Scores(Protocol):
    """What `ActorCritic.score` gives. Make and use it without autograd."""

    log_probs: Tensor
    entropies: Tensor

    def backward(self, of_log_probs: Tensor, of_entropies: Tensor) -> PolicyGradient: ...


def scores(model: ActorCritic, outputs: Tensor, mask: Tensor | None, actions: Tensor) -> Scores:
    if model.blueprint.head.kind == "mixed":
        return _Mixed(model, outputs, mask, actions)
    return (
        _Categorical(outputs, mask, actions)
        if (log_std := model.log_std) is None
        else _Gaussian(outputs, log_std, actions)
    )


class _Categorical:
    def __init__(self, logits: Tensor, mask: Tensor | None, actions: Tensor) -> None:
        self._options, self._actions = torch.arange(logits.shape[1], device=logits.device), actions
        self._logs, self.log_probs, self.entropies = _categorical(logits, mask, actions, self._options)

    def backward(self, of_log_probs: Tensor, of_entropies: Tensor) -> PolicyGradient:
        given = self._logs, self.entropies, self._actions, self._options, of_log_probs, of_entropies
        return PolicyGradient(_categorical_backward(*given)[0], None)


@fused((0, 0, 0, ALL), (0, 0, 0))
def _categorical(logits: Tensor, mask: Tensor | None, actions: Tensor, options: Tensor) -> tuple[Tensor, ...]:
    logs = (logits if mask is None else logits.where(mask, ILLEGAL_LOGIT)).log_softmax(1)
    return logs, logs.where(options.eq(actions[:, None]), 0).sum(1), -(logs.exp() * logs).sum(1)


@fused((0, 0, 0, ALL, 0, 0), (0,))
def _categorical_backward(
    logs: Tensor, entropies: Tensor, actions: Tensor, options: Tensor, of_log_probs: Tensor, of_entropies: Tensor
) -> tuple[Tensor]:
    """A logit moves a log-probability by [it was chosen] - p, and the entropy by -p (log p + entropy)."""
    terms = of_log_probs[:, None] + of_entropies[:, None] * (logs + entropies[:, None])
    return (options.eq(actions[:, None]) * of_log_probs[:, None] - logs.exp() * terms,)


class _Gaussian:
    def __init__(self, means: Tensor, log_std: Tensor, actions: Tensor) -> None:
        self._given = means, actions, log_std
        self.log_probs, self.entropies = _gaussian(*self._given)

    def backward(self, of_log_probs: Tensor, of_entropies: Tensor) -> PolicyGradient:
        return PolicyGradient(*_gaussian_backward(*self._given, of_log_probs, of_entropies))


@fused((0, 0, ALL), (0, 0))
def _gaussian(means: Tensor, actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    distances, log_volume = (actions - means) * (-log_std).exp(), (log_std + distributions.HALF_LOG_2PI).sum(0)
    squares = (distances * distances).sum(1)
    return -0.5 * squares - log_volume, 0 * squares + (log_volume + 0.5 * log_std.shape[0])


@fused((0, 0, ALL, 0, 0), (0, SUM))
def _gaussian_backward(
    means: Tensor, actions: Tensor, log_std: Tensor, of_log_probs: Tensor, of_entropies: Tensor
) -> tuple[Tensor, Tensor]:
    distances = (actions - means) * (precision := (-log_std).exp())
    weighted = distances * of_log_probs[:, None]
    return weighted * precision, weighted * distances + (of_entropies - of_log_probs)[:, None]


class _Mixed:
    def __init__(self, model: ActorCritic, outputs: Tensor, mask: Tensor | None, actions: Tensor) -> None:
        self._outputs, self._log_std = outputs.detach().requires_grad_(), model.log_std
        with torch.set_grad_enabled(True):
            self._scores = model.score(self._outputs, mask, actions)
        self.log_probs, self.entropies = (each.detach() for each in self._scores)

    def backward(self, of_log_probs: Tensor, of_entropies: Tensor) -> PolicyGradient:
        with torch.set_grad_enabled(True):
            loss = self._scores[0] @ of_log_probs + self._scores[1] @ of_entropies
        return PolicyGradient.by_autograd(loss, self._outputs, self._log_std)
