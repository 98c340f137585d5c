"""A multilayer perceptron, or an ensemble of them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from trouper.accel.calls import suits_kernels
from trouper.accel.kernels.compiler import this_cpu
from trouper.accel.kernels.dense import Dense
from trouper.accel.layers import dense_layers
from trouper.devices.context import current
from trouper.networks.settings import LAYER_NORM_FLOOR

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "mish": nn.Mish,
}


class EnsembleLinear(nn.Module):
    """One linear layer of several networks. It maps [N, inputs] or [members, N, inputs] to [members, N, outputs]."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach() for layer in layers]))
        self.bias = nn.Parameter(torch.stack([layer.bias.detach() for layer in layers]))

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.bias)


class Mlp(nn.ModuleList):
    """Linear layers of these sizes, with an activation after all but the last. On a CPU, a small one is one kernel.

    Args:
        last_gain: Makes the layers orthogonal at the start, in place of torch's default.
        members: Makes it this many networks, which take the same inputs and are evaluated as one batch.
        layer_norm: Standardises each hidden layer before its activation, with no learned scale.
        bf16: Does the hidden layers' products in bfloat16. Parameters and their gradients stay float32.
        kernels: Whether it may run as a kernel. By default it follows the job's `resources.kernels`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "relu",
        *,
        last_gain: float | None = None,
        members: int | None = None,
        layer_norm: bool = False,
        bf16: bool = False,
        kernels: bool | None = None,
    ) -> None:
        if activation not in ACTIVATIONS or len(sizes) < 2:
            raise ValueError(f"an Mlp needs two sizes or more, and an activation among {', '.join(ACTIVATIONS)}")
        networks = [_new_layers(sizes, last_gain) for _ in range(members or 1)]
        super().__init__(map(EnsembleLinear, zip(*networks, strict=True)) if members else networks[0])
        self._activate, self._layer_norm, self._bf16 = ACTIVATIONS[activation]().forward, layer_norm, bf16
        self._own_layers, self._kernel_shape = tuple(self), None
        if (current().kernels if kernels is None else kernels) and not bf16:
            shape = Dense(tuple(sizes), activation, LAYER_NORM_FLOOR if layer_norm else None, this_cpu())
            self._kernel_shape = shape if shape.is_small else None

    def forward(self, x: Tensor, constants: int = 0) -> Tensor:
        """Maps [N, inputs] to [N, outputs], or to [members, N, outputs].

        Args:
            constants: The number of leading inputs that need no gradient, which a kernel then skips.
        """
        layers: tuple[Any, ...] = tuple(self)
        # A layer that has been replaced or hooked must be called, as in any other module.
        if layers != self._own_layers or any(map(has_hooks, layers)):
            return self._through(x, layers)
        return self.with_parameters(x, [own for layer in layers for own in (layer.weight, layer.bias)], constants)

    def hidden(self, x: Tensor) -> Tensor:
        """Gives what its last layer takes."""
        return self._through(x, (*tuple(self)[:-1], nn.Identity()))

    def with_parameters(self, x: Tensor, parameters: Sequence[Tensor], constants: int = 0) -> Tensor:
        """Applies it with another weight and bias for each layer."""
        shape = self._kernel_shape
        if shape and suits_kernels(x, *parameters) and _fits(shape, x, parameters):
            return dense_layers(shape, self._plainly, x, parameters, constants)
        return self._plainly(x, parameters)

    def _plainly(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        if (
            self._bf16
        ):  # The last layer stays in float32: PPO's ratio and small TD errors are differences of its outputs.
            parameters = [*(parameter.bfloat16() for parameter in parameters[:-2]), *parameters[-2:]]

        def layer(weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda x: _linear(x.to(weight.dtype) if self._bf16 else x, weight, bias)

        return self._through(x, list(map(layer, parameters[::2], parameters[1::2])))

    def _through(self, x: Tensor, layers: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        for layer in layers[:-1]:
            x = layer(x)
            if self._layer_norm:
                x = nn.functional.layer_norm(x, [int(x.shape[-1])], eps=LAYER_NORM_FLOOR)
            x = self._activate(x)
        return layers[-1](x)


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def initialise_output(layer: nn.Linear, gain: float) -> None:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


def _new_layers(sizes: Sequence[int], last_gain: float | None) -> list[nn.Linear]:
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    if last_gain is not None:
        # Hidden layers keep their random biases. Without them, a tanh network starts as an odd function of
        # standardised inputs: it is slow to fit a symmetric value, and blind at the mean observation.
        for layer in layers[:-1]:
            nn.init.orthogonal_(layer.weight, 2**0.5)
        initialise_output(layers[-1], last_gain)
    return layers


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.dim() == 2:
        return nn.functional.linear(x, weight, bias)
    return torch.baddbmm(bias[:, None], x.expand(len(weight), -1, -1), weight.mT)


def _fits(shape: Dense, x: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Kernels check nothing, so tensors of any other shape go to torch, which explains what is wrong."""
    members = parameters[1].shape[:-1]
    wanted = [(*members, *own) for inputs, outputs in shape.layers for own in ((outputs, inputs), (outputs,))]
    return x.shape[1:] == shape.sizes[:1] and [parameter.shape for parameter in parameters] == wanted
