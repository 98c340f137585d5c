"""Distributions of returns, on a fixed support."""

import torch
from torch import Tensor


def project(probabilities: Tensor, values: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Moves distributions [N, atoms] over `values` onto as many evenly spaced atoms (Bellemare et al., 2017).

    Each value's mass is split between its two neighbours, so the mean stays unless a value lies outside.
    """
    last = probabilities.shape[1] - 1
    places = ((values - low) * (last / (high - low))).clamp_(0, last)
    if not places.is_cpu:  # A GPU adds scattered values in any order, so its sums wouldn't repeat.
        distances = (places[:, :, None] - torch.arange(last + 1, device=places.device)).abs_()
        return ((1 - distances).clamp_(min=0) * probabilities[:, :, None]).sum(1)
    below = places.nan_to_num().floor_().clamp_(max=last - 1)
    above_shares, indices = places - below, below.long()
    projected = torch.zeros_like(probabilities).scatter_add_(1, indices, probabilities * (1 - above_shares))
    return projected.scatter_add_(1, indices + 1, probabilities * above_shares)
