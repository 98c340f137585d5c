"""Networks from pictures [N, channels, height, width] to features."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

# By the shortest side that they suit: each layer's channels, kernel, stride and padding, and the features.
_NATURE = {
    36: (((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)), 512),
    14: (((32, 4, 2, 0), (64, 3, 2, 0)), 256),
    0: (((32, 3, 1, 1), (32, 3, 1, 0)), 128),
}


def nature(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """Mnih et al.'s (2015), with smaller kernels for a picture that those won't fit."""
    plan, features = next(choice for least, choice in _NATURE.items() if min(height, width) >= least)
    layers, sides = list[nn.Module](), [height, width]
    for outputs, kernel, stride, least_padding in plan:
        # Padded where the stride would otherwise leave a strip at the edge unseen.
        padding = [least_padding + ((kernel - side) % stride + 1) // 2 for side in sides]
        layers += [nn.Conv2d(channels, outputs, kernel, stride, (padding[0], padding[1])), nn.ReLU(inplace=True)]
        channels, sides = outputs, [(s + 2 * p - kernel) // stride + 1 for s, p in zip(sides, padding, strict=True)]
    layers += [_Flatten(), nn.Linear(channels * sides[0] * sides[1], features), nn.ReLU(inplace=True)]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers), features


def resnet(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """The 15 layers of IMPALA (Espeholt et al., 2018, figure 3)."""
    layers = list[nn.Module]()
    for outputs in (16, 32, 32):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [_Residual(outputs), _Residual(outputs)]
        channels, height, width = outputs, (height + 1) // 2, (width + 1) // 2
    layers += [nn.ReLU(), _Flatten(), nn.Linear(channels * height * width, 256), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers), 256


CONVOLUTIONS: dict[str, Callable[[int, int, int], tuple[nn.Sequential, int]]] = {"nature": nature, "resnet": resnet}


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.second(self.first(x.relu()).relu_()))


class _Flatten(nn.Module):
    """With the channels last, as they lie in memory, so nothing is copied."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)
