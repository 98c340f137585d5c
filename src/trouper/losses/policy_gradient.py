"""Losses on a policy. Each gives a number for every sample."""

import torch
from torch import Tensor

_SOFT_BOUND = 1.1  # rl_games', a little outside the actions' own


def clipped_surrogate_loss(log_ratios: Tensor, advantages: Tensor, clip: Tensor | float) -> Tensor:
    """Gives PPO's loss, which has no reward for moving a probability further than the clip."""
    ratios = log_ratios.exp()
    clipped_ratios = ratios.clamp(min=1 - clip).clamp(max=1 + clip)
    return -torch.minimum(ratios * advantages, clipped_ratios * advantages)


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """Estimates KL(acting policy, learner's policy) without bias, from log(learner's probability / actor's)."""
    return log_ratios.exp() - 1 - log_ratios


def bounds_loss(means: Tensor) -> Tensor:
    """Penalises means [N, size] beyond ±1.1. Far outside the bounds, any noise gives the same clipped action."""
    return (means.abs() - _SOFT_BOUND).clamp(min=0).square().sum(1)
