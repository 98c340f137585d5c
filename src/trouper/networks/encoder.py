"""The learned layers between a model's inputs and its MLPs. For vectors there are none."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from trouper.errors import JobError
from trouper.networks.blueprint import Blueprint
from trouper.networks.convolutions import CONVOLUTIONS
from trouper.networks.fused_pictures import READABLE, fused_features, stack_of
from trouper.networks.passes import suits_kernels
from trouper.spaces import Leaf
from trouper.variables import filled_in

Inputs = dict[str, Tensor]
"""Observations [N, ...] after the steps that learn nothing. See `input_groups` for the keys."""

_PICTURES_AT_ONCE, _FEW_PLANES = 256, 8


def input_groups(leaves: Sequence[Leaf], blueprint: Blueprint) -> dict[str, list[Leaf]]:
    """Vectors are joined, apart for the policy and the critic. A leaf whose shape matters keeps its name."""
    groups: dict[str, list[Leaf]] = {}
    for leaf in leaves:
        shaped = leaf.channels or (blueprint.network.own_encoder and not leaf.critic_only)
        groups.setdefault(leaf.name if shaped else "privileged" if leaf.critic_only else "flat", []).append(leaf)
    return groups


def scaled(leaf: Leaf, values: Tensor) -> Tensor:
    return values.float() / leaf.scale if leaf.kind == "pixels" else values


class Encoder(nn.Module):
    """Maps the `Inputs` of some leaves to features [N, width]."""

    def __init__(self, leaves: Sequence[Leaf], blueprint: Blueprint) -> None:
        super().__init__()
        network, leaves = blueprint.network, [blueprint.normalize.encoded(leaf) for leaf in leaves]
        own = [leaf for leaf in leaves if network.own_encoder and not leaf.critic_only]
        parts: list[_Own | Picture | _Vector] = [_Own(own, blueprint)] if own else []
        for key, group in input_groups([leaf for leaf in leaves if leaf not in own], blueprint).items():
            kind = "nature" if network.own_encoder else network.encoder
            parts.append(Picture(group[0], kind, blueprint.bf16) if group[0].channels else _Vector(key, group))
        self.parts, self.width = nn.ModuleList(parts), sum(part.width for part in parts)

    def forward(self, inputs: Inputs) -> Tensor:
        features: list[Tensor] = [part.forward(inputs) for part in self.parts]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


class _Vector(nn.Module):
    def __init__(self, key: str, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        self._key, self.width = key, sum(leaf.features for leaf in leaves)

    def forward(self, inputs: Inputs) -> Tensor:
        return inputs[self._key]


class Picture(nn.Module):
    def __init__(self, leaf: Leaf, kind: str, bf16: bool) -> None:
        super().__init__()
        self._leaf, self._bf16 = leaf, bf16
        self.layers, self.width = CONVOLUTIONS[kind](*leaf.picture_shape)
        self._stack = stack_of(leaf, self.layers) if kind == "nature" and not bf16 else None
        self.plain = False  # see `Model.use_plain_layers`

    def forward(self, inputs: Inputs) -> Tensor:
        pictures = inputs[self._leaf.name]
        if torch.is_grad_enabled() or torch.compiler.is_exporting():
            return self._features(pictures)
        return torch.cat(
            [self._features(some) for some in pictures.split(_PICTURES_AT_ONCE * (1 if pictures.is_cpu else 8))]
        )

    def _features(self, pictures: Tensor) -> Tensor:
        leaf, plain = self._leaf, self.plain or torch.compiler.is_exporting() or pictures.requires_grad
        if self._stack and not plain and pictures.dtype in READABLE and suits_kernels(next(self.parameters())):
            return fused_features(self._stack, self.layers, pictures)
        channels, height, width = leaf.picture_shape
        if leaf.channels == "first":
            pictures = pictures.reshape(-1, channels, height, width).permute(0, 2, 3, 1)
        elif len(leaf.shape) == 4:  # a stack of frames, each with its channels last
            pictures = pictures.permute(0, 2, 3, 1, 4).flatten(3)
        # Convolutions are quicker with the channels last in memory, and bytes are quicker to move than floats.
        with _precision(self._bf16, pictures):
            features: Tensor = self.layers(scaled(leaf, _interleaved(pictures)).permute(0, 3, 1, 2))
        return features.float()


class _Own(nn.Module):
    """The user's module. It stays in eval mode, so that the learner computes what the actors did."""

    def __init__(self, leaves: Sequence[Leaf], blueprint: Blueprint) -> None:
        super().__init__()
        self._leaves, name, key = leaves, blueprint.network.encoder, ("network", "encoder")
        self._bf16 = blueprint.bf16
        shapes = {leaf.name: leaf.input_shape for leaf in leaves}
        kwargs = filled_in(blueprint.network.encoder_kwargs)
        module = blueprint.code.find(name, key)(dict(shapes), **kwargs)
        if not isinstance(module, nn.Module):
            raise JobError(f"{name} must give a torch.nn.Module, not {type(module).__name__}", key)
        self.module = module.eval()
        with torch.no_grad():
            found = self.module({leaf: torch.zeros(3, *shape) for leaf, shape in shapes.items()})
        if not (isinstance(found, Tensor) and found.dim() == 2 and len(found) == 3 and found.dtype == torch.float32):
            given = (
                f"{found.dtype} of shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
            )
            raise JobError(f"{name} must map N observations to float32 [N, features]; for 3 it gave {given}", key)
        self.width = found.shape[1]

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, inputs: Inputs) -> Tensor:
        # Copies, which the module is free to change in place.
        copies = {leaf.name: scaled(leaf, inputs[leaf.name]).clone() for leaf in self._leaves}
        with _precision(self._bf16, copies[self._leaves[0].name]):
            features: Tensor = self.module(copies)
        return features.float()


def _interleaved(pictures: Tensor) -> Tensor:
    """A contiguous [N, height, width, channels]. For a few planes of bytes, NumPy takes a third of torch's time."""
    planar = not torch.compiler.is_exporting() and pictures.stride(2) == 1 and 1 < pictures.shape[3] <= _FEW_PLANES
    if not (planar and pictures.is_cpu and pictures.dtype == torch.uint8):
        return pictures.contiguous()
    return torch.from_numpy(np.stack(list(np.moveaxis(pictures.numpy(), 3, 0)), 3))


def _precision(bf16: bool, inputs: Tensor) -> AbstractContextManager[object]:
    # A graph would go on reading a cached cast after the weights had changed.
    return torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False) if bf16 else nullcontext()
