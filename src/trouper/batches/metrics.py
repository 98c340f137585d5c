"""Averaging the metrics of several gradient steps."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Metrics = dict[str, Tensor | float]


def mean_metrics(steps: Sequence[Mapping[str, Tensor | float]]) -> Metrics:
    """Averages each metric over the steps that have it. Tensors stay on their device, so the host doesn't wait."""
    means: Metrics = {}
    for name in dict.fromkeys(name for step in steps for name in step):
        values = [step[name] for step in steps if name in step]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if len(tensors) == len(values):
            means[name] = torch.stack(tensors).detach().float().mean()
        else:
            means[name] = sum(map(float, values)) / len(values)
    return means
