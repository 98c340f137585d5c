"""The learned layers between a model's inputs and its bodies. For vectors there are none."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trouper.accel.calls import suits_kernels
from trouper.accel.layers import convolutions, stack_of
from trouper.devices.recording import is_recording
from trouper.networks.convolutions import CONVOLUTIONS
from trouper.networks.cores import Core
from trouper.networks.entities import Entities
from trouper.networks.memory import Unrolling, Windows
from trouper.networks.mlp import has_hooks
from trouper.networks.model_config import ModelConfig
from trouper.networks.own_modules import TRIAL_ROWS, Wrapper, precision
from trouper.networks.settings import OwnModule
from trouper.spaces import Leaf

_PICTURES_AT_ONCE = 128  # on a CPU, where more would leave the cache
_PICTURES_AT_ONCE_ON_A_GPU, _FEW_PLANES = 2048, 8


class Inputs(NamedTuple):
    """N observations as networks take them: normalised, with categories one-hot. Plain pixels are still bytes."""

    parts: dict[str, Tensor]  # with the keys of `input_groups`
    mask: Tensor | None = None  # [N, options]: the legal actions
    sequences: Unrolling | Windows | None = None  # for a recurrent policy: how the rows follow each other

    @property
    def flat(self) -> Tensor:
        """Everything that the policy sees but pictures, as [N, features]."""
        if "flat" not in self.parts:
            raise ValueError("this observation is only pictures; pass the inputs to the model's encoder instead")
        return self.parts["flat"]

    def rows(self, chosen: Tensor | slice, sequences: Unrolling | Windows | None = None) -> "Inputs":
        def pick(values: Tensor) -> Tensor:
            return values[chosen] if isinstance(chosen, slice) else values.index_select(0, chosen)

        parts = {key: pick(values) for key, values in self.parts.items()}
        return Inputs(parts, None if self.mask is None else pick(self.mask), sequences)

    @staticmethod
    def cat(batches: Sequence["Inputs"]) -> "Inputs":
        """Joins several into one batch, in order."""
        parts = {key: torch.cat([own.parts[key] for own in batches]) for key in batches[0].parts}
        masks = [own.mask for own in batches if own.mask is not None]
        return Inputs(parts, torch.cat(masks) if masks else None)


def input_groups(leaves: Sequence[Leaf], config: ModelConfig) -> dict[str, list[Leaf]]:
    """Vectors are joined, apart for the policy and the critic. A leaf whose shape matters keeps its name."""
    groups: dict[str, list[Leaf]] = {}
    for leaf in leaves:
        shaped = leaf.channels or leaf.entities or (config.network.own_encoder and not leaf.critic_only)
        groups.setdefault(leaf.name if shaped else "privileged" if leaf.critic_only else "flat", []).append(leaf)
    return groups


def scaled(leaf: Leaf, values: Tensor) -> Tensor:
    return values.float() / leaf.scale if leaf.kind == "pixels" else values


class Encoder(nn.Module):
    """Maps the `Inputs` of some leaves to features [N, width]."""

    def __init__(self, leaves: Sequence[Leaf], config: ModelConfig) -> None:
        super().__init__()
        leaves, own = [config.normalize.encoded(leaf) for leaf in leaves], config.network.own("encoder")
        visible = [leaf for leaf in leaves if own and not leaf.critic_only]
        parts: list[_OwnEncoder | Picture | Entities | _Vector] = []
        if own and visible:
            parts.append(_OwnEncoder(own, visible, config))
        groups = input_groups([leaf for leaf in leaves if leaf not in visible], config)
        for key, group in groups.items():
            if group[0].channels:
                kind = config.network.encoder if config.network.encoder in CONVOLUTIONS else "nature"
                parts.append(Picture(group[0], kind, config.bf16, config.kernels))
            elif group[0].entities:
                parts.append(Entities(group[0], sum(leaf.features for leaf in groups.get("flat", ()))))
            else:
                parts.append(_Vector(key, group))
        self.parts, self.width = nn.ModuleList(parts), sum(part.width for part in parts)

    def forward(self, inputs: Inputs) -> Tensor:
        features: list[Tensor] = [part.forward(inputs.parts) for part in self.parts]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def features_of(inputs: Inputs, encoder: Encoder, core: Core | None, from_blank: bool = False) -> Tensor:
    """Applies an encoder and any recurrent core. One that is not the policy's starts `from_blank` hidden states."""
    sequences = inputs.sequences
    if core is None:
        features: Tensor = encoder(inputs)
        return features
    if isinstance(sequences, Windows):
        return sequences.unroll(core, lambda parts: encoder(Inputs(parts)), from_blank)
    if sequences is None or from_blank:
        raise ValueError("a recurrent network needs inputs in sequence, as those of a job's minibatches are")
    return sequences.unroll(core, encoder(inputs))


class _Vector(nn.Module):
    def __init__(self, key: str, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        self._key, self.width = key, sum(leaf.features for leaf in leaves)

    def forward(self, parts: dict[str, Tensor]) -> Tensor:
        return parts[self._key]


class Picture(nn.Module):
    """A CNN for one leaf. On a CPU, the convolutions of the Nature CNN are one kernel."""

    def __init__(self, leaf: Leaf, kind: str, bf16: bool, kernels: bool) -> None:
        super().__init__()
        self._leaf, self._bf16 = leaf, bf16
        self.layers, self.width = CONVOLUTIONS[kind](*leaf.picture_shape)
        self._own_layers = tuple(self.layers)
        self._stack = stack_of(leaf, self._convolutions()) if kind == "nature" and kernels and not bf16 else None

    def forward(self, parts: dict[str, Tensor]) -> Tensor:
        pictures = parts[self._leaf.name]
        if torch.compiler.is_exporting() or (count := self._pieces(pictures)) < 2:
            return self._features(pictures)
        return torch.cat([self._features(some) for some in pictures.tensor_split(count)])

    def _pieces(self, pictures: Tensor) -> int:
        """Two threads can share a recording's pieces. Without gradients, pieces bound the memory."""
        if pictures.is_cpu and is_recording() and len(pictures) >= _PICTURES_AT_ONCE:
            # The kernel takes one picture at a time, so only the layers of torch need small pieces.
            return 2 if self._stack else 2 * math.ceil(len(pictures) / (2 * _PICTURES_AT_ONCE))
        most = _PICTURES_AT_ONCE if pictures.is_cpu else _PICTURES_AT_ONCE_ON_A_GPU
        return 1 if torch.is_grad_enabled() else math.ceil(len(pictures) / most)

    def _features(self, pictures: Tensor) -> Tensor:
        readable = pictures.dtype in (torch.uint8, torch.float32) and not pictures.requires_grad
        if self._stack and readable and self._has_own_layers():
            parameters = [own for layer in self._convolutions() for own in layer.parameters()]
            if suits_kernels(*parameters):
                *_, linear, activation = self.layers
                fused: Tensor = activation(linear(convolutions(self._stack, self._convolved, pictures, parameters)))
                return fused
        with precision(self._bf16, pictures):
            features: Tensor = self.layers(self._channels_first(pictures))
        return features.float()

    def _has_own_layers(self) -> bool:
        """A layer that has been replaced or hooked must be called, as in any other module."""
        layers = tuple(self.layers)
        return layers == self._own_layers and not any(map(has_hooks, layers))

    def _convolutions(self) -> list[nn.Conv2d]:
        return [layer for layer in self.layers if isinstance(layer, nn.Conv2d)]

    def _convolved(self, pictures: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Gives what the kernel does, in torch's operations."""
        x = self._channels_first(pictures)
        for layer, weight, bias in zip(self._convolutions(), parameters[::2], parameters[1::2], strict=True):
            x = nn.functional.conv2d(x, weight, bias, layer.stride, layer.padding).relu()
        return x.permute(0, 2, 3, 1).flatten(1)

    def _channels_first(self, pictures: Tensor) -> Tensor:
        leaf, (channels, height, width) = self._leaf, self._leaf.picture_shape
        if leaf.channels == "first":
            pictures = pictures.reshape(-1, channels, height, width).permute(0, 2, 3, 1)
        elif len(leaf.shape) == 4:  # a stack of frames, each with its channels last
            pictures = pictures.permute(0, 2, 3, 1, 4).flatten(3)
        # Convolutions are quicker with the channels last in memory, and bytes are quicker to move than floats.
        return scaled(leaf, _interleaved(pictures)).permute(0, 3, 1, 2)


class _OwnEncoder(Wrapper):
    def __init__(self, own: OwnModule, leaves: Sequence[Leaf], config: ModelConfig) -> None:
        super().__init__(own, config, {leaf.name: leaf.input_shape for leaf in leaves})
        self._leaves = leaves
        with torch.no_grad():
            found = self.module({leaf.name: torch.zeros(TRIAL_ROWS, *leaf.input_shape) for leaf in leaves})
        self.width = self._width_of(found, "N observations")

    def forward(self, parts: dict[str, Tensor]) -> Tensor:
        # Copies, which the module is free to change in place.
        copies = {leaf.name: scaled(leaf, parts[leaf.name]).clone() for leaf in self._leaves}
        with precision(self._bf16, copies[self._leaves[0].name]):
            features: Tensor = self.module(copies)
        return features.float()


def _interleaved(pictures: Tensor) -> Tensor:
    """Gives contiguous [N, height, width, channels]. For a few planes of bytes, NumPy takes a third of torch's time."""
    if torch.compiler.is_exporting() or is_recording() or not pictures.is_cpu or pictures.dtype != torch.uint8:
        return pictures.contiguous()
    if pictures.stride(2) != 1 or not 1 < pictures.shape[3] <= _FEW_PLANES:
        return pictures.contiguous()
    return torch.from_numpy(np.stack(list(np.moveaxis(pictures.numpy(), 3, 0)), 3))
