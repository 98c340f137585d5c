"""Action distributions for the learner. Each takes the policy network's outputs, [N, size]."""

import math

import torch
from torch import Tensor, nn

from trouper.maths.fusion import ALL, fused
from trouper.networks.settings import ILLEGAL_LOGIT, LOG_STD_RANGE, PADDING_LOGIT, HeadSettings

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else scores.masked_fill(~mask, ILLEGAL_LOGIT)


def categorical(logits: Tensor, mask: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities of `actions`, and entropies, over the legal actions."""
    # [options, N], so that CPU kernels vectorise over the many samples and not the few options
    log_probs = masked(logits, mask).t().contiguous().log_softmax(0)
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
    """The actions that standard normal `noise` gives through tanh, and their log-densities."""

    def __init__(self, outputs: Tensor, noise: Tensor) -> None:
        self._outputs, self._noise = outputs, noise
        self.actions, self.log_probs = _squash(outputs, noise)

    def backward(self, of_actions: Tensor, of_log_probs: Tensor) -> Tensor:
        """The outputs' gradient, from that of the actions and the one that every log-density has."""
        return _squash_backward(self._outputs, self._noise, self.actions, of_actions, of_log_probs)[0]


@fused((0, 0), (0, 0))
def _squash(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """log(1 - tanh(u)^2) is taken as 2 (log 2 - u - softplus(-2u)), which stays exact where tanh rounds to 1."""
    means, log_stds = outputs.chunk(2, 1)
    log_stds = log_stds.clamp(*LOG_STD_RANGE)
    samples = means + log_stds.exp() * noise
    terms = 2 * (samples + nn.functional.softplus(-2 * samples)) - log_stds - 0.5 * noise * noise
    return samples.tanh(), (terms - (HALF_LOG_2PI + 2 * math.log(2))).sum(1)


@fused((0, 0, 0, 0, ALL), (0,))
def _squash_backward(
    outputs: Tensor, noise: Tensor, actions: Tensor, of_actions: Tensor, of_log_probs: Tensor
) -> tuple[Tensor]:
    log_stds = (raw := outputs.chunk(2, 1)[1]).clamp(*LOG_STD_RANGE)
    of_samples = of_actions + actions * (2 * of_log_probs - of_actions * actions)
    of_log_stds = (of_samples * log_stds.exp() * noise - of_log_probs) * log_stds.eq(raw)
    return (torch.cat([of_samples, of_log_stds], 1),)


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
