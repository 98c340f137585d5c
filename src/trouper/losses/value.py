"""Losses on a critic's values. Each gives a number for every sample."""

import torch
from torch import Tensor


def clipped_value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Gives the worse of the squared errors with and without a limit on how far a value has moved."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - targets).square(), (clipped - targets).square())


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """Weights the squares of target - value. Above 0.5, their minimum leans towards the highest targets."""
    return torch.where(errors > 0, expectile, 1 - expectile) * errors.square()
