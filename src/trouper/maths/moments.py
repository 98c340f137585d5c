"""A running mean and variance."""

import torch
from torch import Tensor, nn


def weighted_moments(samples: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of samples [N] or [N, size], under `shares` [N] that sum to 1."""
    mean = shares @ samples
    return mean, shares @ (samples - mean).square_()


class Moments(nn.Module):
    """The exact moments of every sample so far, in float64. With none yet, mean 0 and variance 1."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, samples: Tensor, valid: Tensor) -> None:
        """Adds those of samples [N, *shape] that are `valid` [N], by Chan, Golub and LeVeque's pairwise formula."""
        weights = valid.to(torch.float64)
        count = weights.sum()
        mean, variance = weighted_moments(samples.to(torch.float64), weights / count.clamp(min=1))
        self.count += count
        share = count / self.count.clamp(min=1)
        shift = mean - self.mean
        self.mean += share * shift
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
