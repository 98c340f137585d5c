"""A running mean and variance."""

import torch
from torch import Tensor, nn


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

    def update(self, samples: Tensor) -> None:
        """Adds samples [N, *shape], by the pairwise formula of Chan, Golub and LeVeque."""
        if not len(samples):
            return
        samples = samples.to(torch.float64)
        mean = samples.mean(0)
        variance = (samples - mean).square_().mean(0)
        self.count += len(samples)
        share = len(samples) / self.count
        shift = mean - self.mean
        self.mean += share * shift
        self.variance.copy_((1 - share) * (self.variance + share * shift.square()) + share * variance)
