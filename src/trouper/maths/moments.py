"""A running mean and variance."""

import torch
from torch import Tensor, nn

from trouper.devices.team import ALONE, Team

_COLUMNS_AT_ONCE = 512  # A round of pictures would take gigabytes in float64.


def shares_of(valid: Tensor, team: Team) -> Tensor:
    """Each sample's part in a mean, and 0 where it isn't `valid`. The team's `mean` of their sums is 1."""
    weights = valid.float()
    return weights / team.mean(weights.sum()).clamp(min=1 / team.size)


def weighted_moments(samples: Tensor, shares: Tensor, team: Team = ALONE) -> tuple[Tensor, Tensor]:
    """The mean and variance of the whole team's samples [N] or [N, size], under `shares_of` them."""
    mean = team.mean(shares @ samples)
    return mean, team.mean(shares @ (samples - mean).square_())


class Moments(nn.Module):
    """The exact moments of every sample so far, in float64. With none yet, mean 0 and this `deviation`."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int, deviation: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.full(shape, deviation**2, dtype=torch.float64))

    def update(self, samples: Tensor, valid: Tensor, team: Team = ALONE) -> None:
        """Adds those of samples [N, *shape] that are `valid` [N], by Chan, Golub and LeVeque's pairwise formula."""
        weights = valid.to(torch.float64)
        count = team.sum(weights.sum())
        shares = weights / count.clamp(min=1)
        parts = samples.split(_COLUMNS_AT_ONCE, 1) if samples.dim() > 1 else (samples,)
        mean = team.sum(torch.hstack([shares @ part.double() for part in parts]))
        squares = ((part - own).square_() for part, own in zip(parts, mean.split(_COLUMNS_AT_ONCE), strict=True))
        variance = team.sum(torch.hstack([shares @ part for part in squares])).view_as(self.mean)
        self.count.add_(count)
        share = count / self.count.clamp(min=1)
        shift = mean.view_as(self.mean) - self.mean
        self.mean.add_(share * shift)
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
