"""An actor-critic's log-probabilities and entropies, with their backward passes written out."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trouper.networks import distributions
from trouper.networks.actor_critic import ActorCritic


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
        self._logs, self._actions = distributions.logs_by_option(logits, mask), actions[None]
        self._probabilities = self._logs.exp()
        self.log_probs = self._logs.gather(0, self._actions)[0]
        self.entropies = (self._probabilities * self._logs).sum(0).neg_()

    def backward(self, of_log_probs: Tensor, of_entropies: Tensor) -> PolicyGradient:
        """A logit moves a log-probability by [it was chosen] - p, and the entropy by -p (log p + entropy)."""
        terms = torch.addcmul(of_log_probs, of_entropies, self._logs + self.entropies)
        chosen = torch.zeros_like(terms).scatter_(0, self._actions, 1.0)
        return PolicyGradient(chosen.mul_(of_log_probs).addcmul_(self._probabilities, terms, value=-1).t(), None)


class _Gaussian:
    def __init__(self, means: Tensor, log_std: Tensor, actions: Tensor) -> None:
        self._precision = log_std.neg().exp_()
        self._distances = (actions - means).mul_(self._precision)
        self._squares = self._distances * self._distances
        log_volume = log_std.sum().add_(len(log_std) * distributions.HALF_LOG_2PI)
        self.log_probs = self._squares.sum(1).mul_(-0.5).sub_(log_volume)
        self.entropies = log_volume.add_(0.5 * len(log_std)).expand(len(means))

    def backward(self, of_log_probs: Tensor, of_entropies: Tensor) -> PolicyGradient:
        of_means = (self._distances * self._precision).mul_(of_log_probs[:, None])
        return PolicyGradient(of_means, (of_log_probs @ self._squares).add_((of_entropies - of_log_probs).sum()))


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
