"""Action distributions for the learner. Each takes the policy network's outputs, [N, size]."""

import math

import torch
from torch import Tensor, nn

from trouper.networks.settings import ILLEGAL_LOGIT, LOG_STD_RANGE, PADDING_LOGIT, HeadSettings

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else scores.masked_fill(~mask, ILLEGAL_LOGIT)


def logs_by_option(logits: Tensor, mask: Tensor | None) -> Tensor:
    """Log-probabilities [options, N], so that CPU kernels vectorise over the many samples and not the few options."""
    return masked(logits, mask).t().contiguous().log_softmax(0)


def categorical(logits: Tensor, mask: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities of `actions`, and entropies, over the legal actions."""
    log_probs = logs_by_option(logits, mask)
    return log_probs.gather(0, actions[None])[0], -(log_probs.exp() * log_probs).sum(0)


def gaussian(means: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-densities of `actions`, and entropies, for independent dimensions."""
    log_volume = (log_std + HALF_LOG_2PI).sum()
    distances = ((actions - means) * (-log_std).exp()).square().sum(-1)
    return -0.5 * distances - log_volume, (log_volume + 0.5 * len(log_std)).expand(len(means))


def by_choice(logits: Tensor, mask: Tensor | None, table: Tensor) -> Tensor:
    """[N, choices, most options], by an `option_table`."""
    padded = nn.functional.pad(masked(logits, mask), (0, 1), value=PADDING_LOGIT)
    return padded.index_select(1, table.flatten()).reshape(logits.shape[0], *table.shape)


def mixed(
    outputs: Tensor, mask: Tensor | None, table: Tensor, log_std: Tensor | None, actions: Tensor
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies, for independent choices and any Gaussian dimensions after them."""
    choices, options = len(table), outputs.shape[1] - (0 if log_std is None else len(log_std))
    log_probs = by_choice(outputs[:, :options], mask, table).log_softmax(2)
    chosen = log_probs.gather(2, actions[:, :choices, None].long()).sum((1, 2))
    entropies = -(log_probs.exp() * log_probs).sum((1, 2))
    if log_std is None:
        return chosen, entropies
    densities, more_entropies = gaussian(outputs[:, options:], log_std, actions[:, choices:])
    return chosen + densities, entropies + more_entropies


def divergences(
    outputs: tuple[Tensor, Tensor], mask: Tensor | None, table: Tensor, log_stds: tuple[Tensor | None, Tensor | None]
) -> Tensor:
    """KL(the first policy, the second), for any choices and Gaussian dimensions."""
    (first, second), (log_std, other_log_std) = outputs, log_stds
    options = first.shape[1] - (0 if log_std is None else len(log_std))
    own, other = (by_choice(each[:, :options], mask, table).log_softmax(2) for each in outputs)
    total = (own.exp() * (own - other)).sum((1, 2))
    if log_std is None or other_log_std is None:
        return total
    gaps, widening = (first[:, options:] - second[:, options:]) * (-other_log_std).exp(), log_std - other_log_std
    return total + (0.5 * (gaps.square() + (2 * widening).exp() - 1) - widening).sum(1)


def barriers(outputs: Tensor, mask: Tensor | None, table: Tensor, options: int) -> Tensor:
    """KL(uniform over the legal options, the policy), for any choices."""
    logits = outputs[:, :options]
    return divergences((torch.zeros_like(logits), logits), mask, table, (None, None))


class SquashedGaussian:
    """The actions that standard normal `noise` gives through tanh, and their log-densities.

    log(1 - tanh(u)^2) is taken as 2 (log 2 - u - softplus(-2u)), which stays exact where tanh rounds to 1.
    """

    def __init__(self, outputs: Tensor, noise: Tensor) -> None:
        means, self._raw_log_stds = outputs.chunk(2, 1)
        self._log_stds = self._raw_log_stds.clamp(*LOG_STD_RANGE)
        self._offsets = self._log_stds.exp().mul_(noise)
        samples = self._offsets + means
        terms = nn.functional.softplus(samples * -2).add_(samples).mul_(2).sub_(self._log_stds)
        terms = terms.addcmul_(noise, noise, value=-0.5).sub_(HALF_LOG_2PI + 2 * math.log(2))
        self.actions, self.log_probs = samples.tanh_(), terms.sum(1)

    def backward(self, of_actions: Tensor, of_log_probs: Tensor) -> Tensor:
        """The outputs' gradient, from that of the actions and the one that every log-density has."""
        actions = self.actions
        of_samples = of_actions.addcmul(actions, of_actions.mul(actions).neg_().add_(of_log_probs, alpha=2))
        of_log_stds = (of_samples * self._offsets).sub_(of_log_probs).mul_(self._log_stds == self._raw_log_stds)
        return torch.cat([of_samples, of_log_stds], 1)


def return_outputs(outputs: Tensor, head: HeadSettings) -> Tensor:
    """[N, actions, atoms] for a greedy head: the logits of each action's return, or its value as the only atom."""
    outputs = outputs.unflatten(1, (head.actions + head.duelling, -1))
    if not head.duelling:
        return outputs
    of_state, advantages = outputs.split([1, head.actions], 1)
    combined: Tensor = advantages + (of_state - advantages.mean(1, keepdim=True))
    return combined


def expected_returns(outputs: Tensor, support: Tensor) -> Tensor:
    """From `return_outputs`, or some of them."""
    return (outputs.softmax(-1) * support).sum(-1) if len(support) else outputs[..., 0]
