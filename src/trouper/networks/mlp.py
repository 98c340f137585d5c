"""A multilayer perceptron whose backward pass is written out, to pick the quickest CPU kernel for each step."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_aten = torch.ops.aten
_VECTORS = torch.backends.cpu.get_cpu_capability()
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and _VECTORS == "AVX512"  # on narrower ones, BLAS is as quick
_ONEDNN_FROM = 2**20  # multiplications; below this, its overhead outweighs its quicker kernels
_ONEDNN_TRANSPOSED_FROM = 2**25  # where an operand must first be copied in transposed order
_MINUS_ONE = torch.tensor(-1.0)


class _Activation(NamedTuple):
    """Both work in place. `backward` takes the gradient and the activation's output."""

    forward: Callable[[Tensor], object]
    backward: Callable[[Tensor, Tensor], object]


def _tanh(x: Tensor) -> None:
    """torch's own is three times slower than the first form on AVX2, and ten times slower than NumPy's on AVX-512."""
    if _VECTORS == "AVX2":
        torch.add(_MINUS_ONE, x.add_(x).sigmoid_(), alpha=2, out=x)
    else:
        np.tanh(values := x.numpy(), out=values)


_ACTIVATIONS = {
    "tanh": _Activation(_tanh, lambda g, y: _aten.tanh_backward.grad_input(g, y, grad_input=g)),
    "relu": _Activation(torch.relu_, lambda g, y: _aten.threshold_backward.grad_input(g, y, 0, grad_input=g)),
    "elu": _Activation(
        nn.functional.elu_, lambda g, y: _aten.elu_backward.grad_input(g, 1, 1, 1, True, y, grad_input=g)
    ),
}


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, onednn_from: int = _ONEDNN_FROM) -> Tensor:
    """x @ weight.T + bias. The kernel follows from the shapes alone, so results repeat."""
    if _HAS_ONEDNN and x.shape[0] * weight.numel() >= onednn_from and x.dtype == torch.float32:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return product
    return nn.functional.linear(x, weight, bias)


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    """gradient.T @ inputs. BLAS is several times quicker with the narrow operand first."""
    if inputs.shape[1] < gradient.shape[1]:
        return _weight_gradient(inputs, gradient).t()
    return _linear(gradient.t(), inputs.t(), onednn_from=_ONEDNN_TRANSPOSED_FROM)


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: _Activation, x: Tensor, *parameters: Tensor) -> Tensor:
        weights, inputs = parameters[::2], list[Tensor]()
        for weight, bias in zip(weights, parameters[1::2], strict=True):
            if inputs:
                activation.forward(x)
            inputs.append(x)
            x = _linear(x, weight, bias)
        ctx.activation = activation
        ctx.save_for_backward(*inputs, *weights)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, gradients = ctx.saved_tensors, list[Tensor]()
        depth = len(saved) // 2
        gradient = gradient.contiguous()
        for layer in reversed(range(depth)):
            inputs, weight = saved[layer], saved[depth + layer]
            gradients += [gradient.sum(0), _weight_gradient(gradient, inputs)]
            if layer or ctx.needs_input_grad[1]:
                gradient = _linear(gradient, weight.t())
            if layer:
                ctx.activation.backward(gradient, inputs)
        return None, gradient if ctx.needs_input_grad[1] else None, *reversed(gradients)


class Mlp(nn.ModuleList):
    """Linear layers of these sizes, orthogonal at the start, with an activation after all but the last."""

    def __init__(self, sizes: Sequence[int], activation: str, last_gain: float) -> None:
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else 2**0.5)
        # Hidden layers keep their random biases. Without them, a tanh network starts as an odd function of
        # standardised inputs: it is slow to fit a symmetric value, and blind at the mean observation.
        nn.init.zeros_(layers[-1].bias)
        super().__init__(layers)
        self._activation = _ACTIVATIONS[activation]
        self._in_order = list(self.parameters())

    def forward(self, x: Tensor) -> Tensor:
        """Maps [N, inputs] to [N, outputs]."""
        outputs: Tensor = _Layers.apply(self._activation, x, *self._in_order)  # type: ignore[no-untyped-call]
        return outputs
