"""The hidden layers of an actor or a critic, as the job's `network` section describes them."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from trouper.devices.context import current
from trouper.networks.mlp import ACTIVATIONS, Mlp, initialise_output
from trouper.networks.model_config import ModelConfig
from trouper.networks.own_modules import TRIAL_ROWS, Wrapper, precision
from trouper.networks.settings import LAYER_NORM_FLOOR, Body, OwnModule

_EXPANSION = 4  # of a residual block's inner layer
_MOST_RATIO, _MOST_SHIFT = 3, 5  # of batch renormalisation's corrections


class BatchNorm(nn.BatchNorm1d):
    """Uses a batch's own statistics only in training mode with gradients on, and otherwise the running ones.

    Several learners share the running statistics. After `renorm_after` batches, if that is set, it corrects a batch's
    statistics towards the running ones, which is batch renormalisation (Ioffe, 2017, arXiv:1702.03275).
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, features: int, momentum: float = 0.01, renorm_after: int | None = None) -> None:
        super().__init__(features, momentum=momentum)
        self.renorm_after = renorm_after

    def forward(self, x: Tensor) -> Tensor:
        learning, running = self.training and torch.is_grad_enabled(), (self.running_mean, self.running_var)
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if learning and self.renorm_after is not None:
            ratio, shift = self._corrections(x, self.num_batches_tracked.add_(1) > self.renorm_after)
            weight, bias = weight * ratio, bias + weight * shift
        outputs = nn.functional.batch_norm(x, *running, weight, bias, learning, self.momentum or 0, self.eps)
        if learning and (team := current().team).size > 1:
            for statistic in self.buffers():
                if statistic.is_floating_point():
                    statistic.data.copy_(team.mean(statistic))
        return outputs

    @torch.no_grad()
    def _corrections(self, x: Tensor, is_on: Tensor) -> tuple[Tensor, Tensor]:
        mean, deviation = x.float().mean(0), (self.running_var + self.eps).sqrt()
        ratio = (((x - mean).square().mean(0) + self.eps).sqrt() / deviation).clamp(1 / _MOST_RATIO, _MOST_RATIO)
        shift = ((mean - self.running_mean) / deviation).clamp(-_MOST_SHIFT, _MOST_SHIFT)
        return torch.where(is_on, ratio, 1), torch.where(is_on, shift, 0)


class Residual(nn.Module):
    """SimBa's body (Lee et al., 2024, arXiv:2410.09754), which maps [N, inputs] to normalised features [N, width]."""

    def __init__(
        self, inputs: int, width: int, blocks: int, activation: str = "relu", batch_norm: bool = False
    ) -> None:
        super().__init__()
        norm, inner = BatchNorm if batch_norm else nn.LayerNorm, _EXPANSION * width
        self.first, self.norm = nn.Linear(inputs, width), norm(width)
        self.blocks = nn.ModuleList(
            nn.Sequential(norm(width), nn.Linear(width, inner), ACTIVATIONS[activation](), nn.Linear(inner, width))
            for _ in range(blocks)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        features: Tensor = self.norm(x)
        return features


def new_network(
    config: ModelConfig,
    body: Body,
    inputs: int,
    outputs: int,
    *,
    last_gain: float | None = None,
    members: int | None = None,
    layer_norm: bool = False,
    may_train: bool = False,
) -> nn.Module:
    """Gives a body with a linear output layer. The options are those of `Mlp`.

    A user's body follows `train` and `eval` only if it `may_train`, which one that actors run may not.
    """
    if body.is_plain_mlp:
        return Mlp(
            (inputs, *body.hidden, outputs),
            body.activation,
            last_gain=last_gain,
            members=members,
            layer_norm=layer_norm,
            bf16=config.bf16,
            kernels=config.kernels,
        )

    def member() -> nn.Module:
        layers, width = new_body(config, body, inputs, layer_norm, may_train)
        last = nn.Linear(width, outputs)
        if last_gain is not None:
            initialise_output(last, last_gain)
        return nn.Sequential(layers, last)

    return _Ensemble(member() for _ in range(members)) if members else member()


def new_body(
    config: ModelConfig, body: Body, inputs: int, layer_norm: bool = False, may_train: bool = False
) -> tuple[nn.Module, int]:
    """Gives the hidden layers alone, and the width of their features."""
    if body.dropout and body.name != "mlp":
        raise ValueError("dropout is for a critic whose body is mlp")
    if body.own:
        own = _OwnBody(body.own, config, inputs, may_train)
        return own, own.width
    if body.name == "residual":
        residual = Residual(inputs, body.hidden[0], len(body.hidden), body.activation, body.batch_norm)
        return _InPrecision(config.bf16, residual), body.hidden[0]
    sizes = (inputs, *body.hidden)
    layers: list[nn.Module] = [BatchNorm(inputs)] if body.batch_norm else []
    for before, after in pairwise(sizes):
        layers.append(nn.Linear(before, after))
        if body.dropout:
            layers.append(nn.Dropout(body.dropout))
        if layer_norm:
            layers.append(nn.LayerNorm(after, LAYER_NORM_FLOOR, elementwise_affine=False))
        layers.append(ACTIVATIONS[body.activation]())
        if body.batch_norm:
            layers.append(BatchNorm(after))
    return _InPrecision(config.bf16, *layers), sizes[-1]


class _InPrecision(nn.Sequential):
    def __init__(self, bf16: bool, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self._bf16 = bf16

    def forward(self, x: Tensor) -> Tensor:
        with precision(self._bf16, x):
            features: Tensor = super().forward(x)  # type: ignore[no-untyped-call]
        return features.float()


class _Ensemble(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self])


class _OwnBody(Wrapper):
    def __init__(self, own: OwnModule, config: ModelConfig, inputs: int, may_train: bool) -> None:
        super().__init__(own, config, inputs)
        with torch.no_grad():
            self.width = self._width_of(self.module(torch.zeros(TRIAL_ROWS, inputs)), f"[N, {inputs}]")
        self._may_train = may_train
        self.train()

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode and self._may_train)
        return self

    def forward(self, x: Tensor) -> Tensor:
        with precision(self._bf16, x):
            features: Tensor = self.module(x.clone())  # which it is free to change in place
        return features.float()
