"""A running mean and variance."""

import math

import torch
from torch import Tensor, nn

from trouper.devices.context import current
from trouper.devices.tensors import LARGE_BYTES
from trouper.networks.settings import VARIANCE_FLOOR

_COLUMNS_AT_ONCE = 512  # A round of pictures would take gigabytes in float64.
_PARTS = 8  # at least, of a large round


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

    @property
    def deviation(self) -> Tensor:
        return (self.variance + VARIANCE_FLOOR).sqrt()

    @torch.no_grad()
    def update(self, samples: Tensor, valid: Tensor) -> None:
        """Adds those of samples [N, *shape] that are `valid` [N], by Chan, Golub and LeVeque's pairwise formula."""
        team, weights = current().team, valid.to(torch.float64)
        count = team.sum(weights.sum())
        fractions = weights / count.clamp(min=1)
        columns = _COLUMNS_AT_ONCE
        if samples.dim() > 1 and samples.nbytes > LARGE_BYTES / 2:
            columns = min(columns, math.ceil(samples.shape[1] / _PARTS))
        parts = samples.split(columns, 1) if samples.dim() > 1 else (samples,)
        mean = team.sum(torch.hstack([fractions @ part.double() for part in parts]))
        squares = ((part - own).square_() for part, own in zip(parts, mean.split(columns), strict=True))
        variance = team.sum(torch.hstack([fractions @ part for part in squares])).view_as(self.mean)
        self.count.add_(count)
        share = count / self.count.clamp(min=1)
        shift = mean.view_as(self.mean) - self.mean
        self.mean.add_(share * shift)
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
