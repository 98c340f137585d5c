"""Tuning the weight of a policy's entropy, as SAC does."""

import math

import torch
from torch import Tensor, nn


def new_log_temperature(temperature: float | str, device: torch.device, start: float = 1.0) -> nn.Parameter:
    """Gives the log of a fixed temperature, or for "auto" a parameter to learn, whose first temperature is `start`."""
    is_tuned = temperature == "auto"
    first = math.log(start if is_tuned else float(temperature))
    return nn.Parameter(torch.full((), first, device=device), requires_grad=is_tuned)


def temperature_loss(log_temperature: Tensor, entropies: Tensor, target: float, mask: Tensor | None = None) -> Tensor:
    """Gives one number, which raises the temperature while the mean of the entropies [N] is below the target.

    The target is less where a `mask` [N, options] allows fewer actions. One out of reach would raise it for ever.
    """
    if mask is None or mask.shape[1] == 1:
        return log_temperature * (entropies.detach().mean() - target)
    reachable = mask.float().sum(1).log().mean() * (target / math.log(mask.shape[1]))
    return log_temperature * (entropies.detach().mean() - reachable)
