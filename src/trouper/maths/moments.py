"""A running mean and variance."""

import torch
from torch import Tensor, nn

from trouper.devices.team import ALONE, Team


def shares_of(valid: Tensor, team: Team) -> Tensor:
    """Each sample's part in a mean, and 0 where it isn't `valid`. The team's `mean` of their sums is 1."""
    weights = valid.float()
    return weights / team.mean(weights.sum()).clamp(min=1 / team.size)


def weighted_moments(samples: Tensor, shares: Tensor, team: Team = ALONE) -> tuple[Tensor, Tensor]:
    """The mean and variance of the whole team's samples [N] or [N, size], under `shares_of` them."""
    mean = team.mean(shares @ samples)
    return mean, team.mean(shares @ (samples - mean).square_())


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

    def update(self, samples: Tensor, valid: Tensor, team: Team = ALONE) -> None:
        """Adds those of samples [N, *shape] that are `valid` [N], by Chan, Golub and LeVeque's pairwise formula."""
        weights = valid.to(torch.float64)
        count = team.sum(weights.sum())
        shares = weights / count.clamp(min=1)
        mean = team.sum(shares @ (samples := samples.to(torch.float64)))
        variance = team.sum(shares @ (samples - mean).square_())
        self.count.add_(count)
        share = count / self.count.clamp(min=1)
        shift = mean - self.mean
        self.mean.add_(share * shift)
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
