"""An encoder of your own."""

import math

import torch
from torch import Tensor, nn


class Gated(nn.Module):
    """A gated linear unit over all parts of the observation."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], width: int = 32) -> None:
        super().__init__()
        self.linear = nn.Linear(sum(map(math.prod, shapes.values())), 2 * width)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        joined = torch.cat([values.flatten(1) for values in observations.values()], 1)
        return nn.functional.glu(self.linear(joined))
