"""Learning a distribution of returns, on a fixed support or as quantiles."""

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
    below = torch.where(places < last, places.floor(), last - 1)  # which is an atom even for a NaN
    above_shares, indices = places - below, below.long()
    projected = torch.zeros_like(probabilities).scatter_add_(1, indices, probabilities * (1 - above_shares))
    projected[:, 1:].scatter_add_(1, indices, probabilities * above_shares)
    return projected


def quantile_huber_loss(quantiles: Tensor, targets: Tensor, kappa: float = 1.0) -> Tensor:
    """Gives the loss [..., N] of quantiles [..., N, Q] against samples [N, S] of the return (Dabney et al., 2018).

    Quantile i stands for the level (i + 0.5) / Q. The loss is the mean over every pair of a quantile and a sample. The
    samples get no gradient.
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device) + 0.5)[:, None] / count
    # The pairs are many, so their slopes are worked out here, at a third of the cost of a backward pass through them.
    with torch.no_grad():
        errors = targets[:, None, :] - quantiles[..., None]
        clipped = errors.clamp(-kappa, kappa)
        slopes = (clipped.abs() * (2 * levels - 1)).add_(clipped)  # weighted by 2 x level, or 2 x (1 - level) below 0
        losses, gradients = errors.sub_(clipped, alpha=0.5).mul_(slopes).mean(-1), -slopes.mean(-1)
    return (losses + gradients * (quantiles - quantiles.detach())).mean(-1) / (2 * kappa)
