"""Advantages and value targets. Every tensor is time-major, [T, B].

`next_values[t]` is the value of the observation that step t led to: at an episode's end that is its final
observation, not the next episode's first. A terminated step doesn't bootstrap, even if it is truncated too.
"""

import torch
from torch import Tensor

from trouper.devices.recording import is_recording


def _accumulate(sums: Tensor, factors: Tensor) -> Tensor:
    """In place, adds factors[t] * sums[t + 1] to sums[t], from the last step back."""
    if sums.is_cpu and not is_recording():  # NumPy has a third of torch's overhead for each row.
        rows = sums.numpy()[::-1]
        for later, row, factor in zip(rows, rows[1:], factors.numpy()[-2::-1], strict=False):
            row += factor * later
    else:
        by_step, factor_rows = sums.unbind(), factors.unbind()
        for t in range(len(by_step) - 2, -1, -1):
            by_step[t].addcmul_(factor_rows[t], by_step[t + 1])
    return sums


def _unless(flags: Tensor, value: float, like: Tensor) -> Tensor:
    """`value`, and 0 where a flag is set. A CPU converts bytes far quicker than it does booleans or masks."""
    return flags.view(torch.uint8).to(like.dtype).mul_(-value).add_(value)


def _deltas(rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    return (rewards - values).addcmul_(_unless(terminated, gamma, values), next_values)


@torch.no_grad()
def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """Gives generalised advantage estimates (Schulman et al., 2016), without gradients."""
    deltas = _deltas(rewards, values, next_values, terminated, gamma)
    return _accumulate(deltas, _unless(terminated | truncated, gamma * lam, deltas))


@torch.no_grad()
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
    """Gives V-trace's value targets and advantages (Espeholt et al., 2018, section 4), without gradients.

    `log_ratios` is log(learner's probability / actor's probability) of each action taken.
    """
    ratios = log_ratios.exp()
    rhos = ratios.clamp(max=rho_clip)
    deltas = _deltas(rewards, values, next_values, terminated, gamma)
    discounts = _unless(terminated | truncated, gamma, deltas)
    corrections = _accumulate(rhos * deltas, discounts * lam * ratios.clamp(max=c_clip))
    next_corrections = torch.cat([corrections[1:], torch.zeros_like(corrections[:1])])
    return values + corrections, rhos * (deltas + discounts * next_corrections)
