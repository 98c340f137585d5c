"""Advantages and value targets. Every tensor is time-major, [T, B].

`next_values[t]` is the value of the observation that step t led to: at an episode's end that is its final
observation, not the next episode's first. A terminated step doesn't bootstrap, even if it is truncated too.
"""

import torch
from torch import Tensor


def discounted_sums(terms: Tensor, factors: Tensor) -> Tensor:
    """Solves sums[t] = terms[t] + factors[t] * sums[t + 1], with nothing after the last step."""
    sums = terms.clone()
    rows, factor_rows = sums.unbind(), factors.unbind()
    for t in range(len(rows) - 2, -1, -1):
        rows[t].addcmul_(factor_rows[t], rows[t + 1])
    return sums


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016)."""
    deltas = rewards + gamma * next_values.masked_fill(terminated, 0) - values
    goes_on = (~(terminated | truncated)).to(deltas.dtype)
    return discounted_sums(deltas, gamma * lam * goes_on)


def vtrace(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    log_ratios: Tensor,
    gamma: float,
    lam: float = 1.0,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace value targets and policy-gradient advantages (Espeholt et al., 2018, section 4).

    `log_ratios` is log(learner's probability / actor's probability) of each action taken.
    """
    ratios = log_ratios.exp()
    rhos = ratios.clamp(max=rho_clip)
    deltas = rewards + gamma * next_values.masked_fill(terminated, 0) - values
    discounts = gamma * (~(terminated | truncated)).to(deltas.dtype)
    corrections = discounted_sums(rhos * deltas, discounts * lam * ratios.clamp(max=c_clip))
    next_corrections = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    return values + corrections, rhos * (deltas + discounts * next_corrections)
