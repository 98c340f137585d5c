"""Networks from pictures [N, channels, height, width] to features."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

_KEYPOINTS, _LEAST_STRIDED_SIDE = 32, 24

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


def spatial_softmax(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """CoordConv (Liu et al., 2018, arXiv:1807.03247), then each channel's expected position (Levine et al., 2016)."""
    layers: list[nn.Module] = [_WithCoordinates(height, width)]
    channels += 2
    for outputs in (16, 32):
        stride = 2 if min(height, width) >= _LEAST_STRIDED_SIDE else 1
        layers += [nn.Conv2d(channels, outputs, 2 * stride + 1, stride, stride), nn.ReLU(inplace=True)]
        channels, height, width = outputs, -(-height // stride), -(-width // stride)
    layers += [nn.Conv2d(channels, _KEYPOINTS, 1), _ExpectedPositions(height, width)]
    for layer in layers:
        if isinstance(layer, nn.Conv2d):
            nn.init.orthogonal_(layer.weight, 2**0.5)
    return nn.Sequential(*layers), 2 * _KEYPOINTS


CONVOLUTIONS: dict[str, Callable[[int, int, int], tuple[nn.Sequential, int]]] = {
    "nature": nature,
    "resnet": resnet,
    "spatial_softmax": spatial_softmax,
}


class _Grid(nn.Module):
    coordinates: Tensor  # [2, height, width]: each pixel's row and column, from -1 to 1

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        grids = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
        self.register_buffer("coordinates", torch.stack(grids), persistent=False)


class _WithCoordinates(_Grid):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.coordinates.expand(x.shape[0], -1, -1, -1)], 1)


class _ExpectedPositions(_Grid):
    def forward(self, x: Tensor) -> Tensor:
        # A small object must outweigh all the other pixels, so the logits grow with the log of their number.
        weights = (x.flatten(2) * math.log(self.coordinates[0].numel())).softmax(2)
        return (weights @ self.coordinates.flatten(1).t()).flatten(1)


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
