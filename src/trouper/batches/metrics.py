"""Averaging the metrics of several gradient steps."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Metrics = dict[str, Tensor | float]


def mean_metrics(steps: Sequence[Mapping[str, Tensor | float]], counted: Sequence[Tensor] | None = None) -> Metrics:
    """Averages each metric over the steps that have it. Tensors stay on their device, so the host doesn't wait.

    Args:
        counted: A flag for each step, which leaves it out if it is false. It applies to the tensors of every step.
    """
    means: Metrics = {}
    weights = None if counted is None else torch.stack(list(counted)).float()
    for name in dict.fromkeys(name for step in steps for name in step):
        values = [step[name] for step in steps if name in step]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if len(tensors) < len(values):
            means[name] = sum(map(float, values)) / len(values)
            continue
        stacked = torch.stack(tensors).detach().float().reshape(len(tensors), -1).mean(1)
        if weights is None or len(weights) != len(stacked):
            means[name] = stacked.mean()
        else:
            means[name] = (stacked * weights).sum() / weights.sum().clamp(min=1)
    return means
