"""A multilayer perceptron whose backward pass is written out, to pick the quickest CPU kernel for each step."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trouper.machine import cpu_is_amd
from trouper.networks.settings import LAYER_NORM_FLOOR

_aten = torch.ops.aten
_VECTORS = torch.backends.cpu.get_cpu_capability()
# There BLAS has half of oneDNN's speed. On other CPUs it is as quick, and has less overhead.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and _VECTORS == "AVX512" and cpu_is_amd()
_ONEDNN_FROM = 2**20  # multiplications; below this, its overhead outweighs its quicker kernels
_ONEDNN_TRANSPOSED_FROM = 2**25  # where an operand must first be copied in transposed order
_MINUS_ONE = torch.tensor(-1.0)


class _Activation(NamedTuple):
    """The first two work in place. `backward` takes the gradient and the activation's output."""

    forward: Callable[[Tensor], object]
    backward: Callable[[Tensor, Tensor], object]
    plain: Callable[[Tensor], Tensor]  # for export


class _Style(NamedTuple):
    activation: _Activation
    layer_norm: bool
    bf16: bool


def _tanh(x: Tensor) -> None:
    """torch's own is three times slower than the first form on AVX2, and ten times slower than NumPy's on AVX-512."""
    if not x.is_cpu or x.dtype != torch.float32:
        x.tanh_()
    elif _VECTORS == "AVX2":
        torch.add(_MINUS_ONE, x.add_(x).sigmoid_(), alpha=2, out=x)
    else:
        np.tanh(values := x.numpy(), out=values)


_ACTIVATIONS = {
    "tanh": _Activation(_tanh, lambda g, y: _aten.tanh_backward.grad_input(g, y, grad_input=g), torch.tanh),
    "relu": _Activation(
        torch.relu_, lambda g, y: _aten.threshold_backward.grad_input(g, y, 0, grad_input=g), torch.relu
    ),
    "elu": _Activation(
        nn.functional.elu_,
        lambda g, y: _aten.elu_backward.grad_input(g, 1, 1, 1, True, y, grad_input=g),
        nn.functional.elu,
    ),
}


def _suits_onednn(x: Tensor) -> bool:
    return _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, onednn_from: int = _ONEDNN_FROM) -> Tensor:
    """x @ weight.T + bias, for one network or a batch. The kernel follows from the shapes alone, so results repeat."""
    onednn = _suits_onednn(x) and x.shape[-2] * weight.shape[-2:].numel() >= onednn_from
    if weight.dim() == 3 and onednn:
        return torch.stack([_linear(x[i], w, None if bias is None else bias[i], 0) for i, w in enumerate(weight)])
    if weight.dim() == 3 and weight.shape[1] == 1:  # BLAS is several times quicker with a narrow operand first.
        return (torch.bmm(weight, x.mT) if bias is None else torch.baddbmm(bias[..., None], weight, x.mT)).mT
    if weight.dim() == 3:
        return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias[:, None], x, weight.mT)
    if onednn:
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return product
    return nn.functional.linear(x, weight, bias)


def _weight_gradient(gradient: Tensor, inputs: Tensor, out: Tensor) -> None:
    """gradient.T @ inputs. BLAS is several times quicker with the narrow operand first."""
    if inputs.is_cpu and inputs.shape[-1] < gradient.shape[-1]:
        out.copy_(_linear(inputs.mT, gradient.mT, onednn_from=_ONEDNN_TRANSPOSED_FROM).mT)
    elif _suits_onednn(inputs) or inputs.dtype != out.dtype:
        out.copy_(_linear(gradient.mT, inputs.mT, onednn_from=_ONEDNN_TRANSPOSED_FROM))
    else:
        torch.matmul(gradient.mT, inputs, out=out)


class Pass:
    """A forward pass that keeps what its backward pass needs. Make and use it without autograd."""

    def __init__(self, style: _Style, x: Tensor, parameters: Sequence[Tensor]) -> None:
        activation, layer_norm, bf16 = style
        if bf16:  # The last layer stays in float32: PPO's ratio and small TD errors are differences of its outputs.
            parameters = [*(parameter.bfloat16() for parameter in parameters[:-2]), *parameters[-2:]]
        self._activation, self._weights, self._dtype = activation, parameters[::2], x.dtype
        self._inputs, self._norms = list[Tensor](), list[tuple[Any, ...]]()
        if parameters[0].dim() == 3:
            x = x.expand(parameters[0].shape[0], -1, -1)
        for weight, bias in zip(self._weights, parameters[1::2], strict=True):
            if bf16:
                x = x.to(weight.dtype)
            if self._inputs and layer_norm:
                normalised, *moments = torch.native_layer_norm(x, x.shape[-1:], None, None, LAYER_NORM_FLOOR)
                self._norms.append((x, x.shape[-1:], *moments))
                x = normalised
            if self._inputs:
                activation.forward(x)
            self._inputs.append(x)
            x = _linear(x, weight, bias)
        self.outputs = x

    def backward(self, gradient: Tensor, into: Sequence[Tensor] | None, columns: slice | None = None) -> Tensor:
        """Writes the parameters' gradients `into` some tensors, and gives that of some `columns` of the inputs."""
        for layer in reversed(range(len(self._weights))):
            inputs, weight = self._inputs[layer], self._weights[layer]
            if gradient.dtype != weight.dtype:
                gradient = gradient.to(weight.dtype)
            if into:
                _weight_gradient(gradient, inputs, into[2 * layer])
                torch.sum(gradient, -2, dtype=self._dtype, out=into[2 * layer + 1])
            if layer:
                gradient = _linear(gradient, weight.mT)
                self._activation.backward(gradient, inputs)
            if layer and self._norms:
                wanted = (True, False, False)
                gradient = _aten.native_layer_norm_backward(gradient, *self._norms[layer - 1], None, None, wanted)[0]
        if columns is None:
            return gradient[:0]
        gradient = _linear(gradient, self._weights[0][..., columns].mT).to(self._dtype)
        return gradient.sum(0) if gradient.dim() == 3 else gradient


class _WithAutograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, style: _Style, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.run = Pass(style, x, parameters)
        ctx.save_for_backward(*parameters)
        return ctx.run.outputs.detach()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients, for_inputs = [torch.empty_like(p) for p in ctx.saved_tensors], ctx.needs_input_grad[1]
        of_inputs = ctx.run.backward(gradient.contiguous(), gradients, slice(None) if for_inputs else None)
        return None, of_inputs if for_inputs else None, *gradients


class _Members(nn.Module):
    """One layer of several networks."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([layer.weight.detach() for layer in layers]))
        self.bias = nn.Parameter(torch.stack([layer.bias.detach() for layer in layers]))


def _new_layers(sizes: Sequence[int], last_gain: float | None) -> list[nn.Linear]:
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    if last_gain is not None:
        for layer in layers:
            nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else 2**0.5)
        # Hidden layers keep their random biases. Without them, a tanh network starts as an odd function of
        # standardised inputs: it is slow to fit a symmetric value, and blind at the mean observation.
        nn.init.zeros_(layers[-1].bias)
    return layers


class Mlp(nn.ModuleList):
    """Linear layers of these sizes, with an activation after all but the last.

    Args:
        last_gain: Makes the layers orthogonal at the start, in place of torch's default.
        members: Makes it this many networks, which take the same inputs and are evaluated as one batch.
        layer_norm: Standardises each hidden layer before its activation, with no learned scale.
        bf16: Does the hidden layers' products in bfloat16. Parameters and their gradients stay float32.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        last_gain: float | None = None,
        members: int | None = None,
        layer_norm: bool = False,
        bf16: bool = False,
    ) -> None:
        networks = [_new_layers(sizes, last_gain) for _ in range(members or 1)]
        super().__init__(map(_Members, zip(*networks, strict=True)) if members else networks[0])
        self._style = _Style(_ACTIVATIONS[activation], layer_norm, bf16)
        self.plain = False  # Set it to use torch's own layers, which are slower and have second derivatives.

    @cached_property
    def in_order(self) -> list[Tensor]:
        """Its parameters. Move it to its device first."""
        return list(self.parameters())

    def forward(self, x: Tensor) -> Tensor:
        """Maps [N, inputs] to [N, outputs], or to [members, N, outputs]."""
        if self.plain or torch.compiler.is_exporting():
            return self._plainly(x)
        outputs: Tensor = _WithAutograd.apply(self._style, x, *self.in_order)  # type: ignore[no-untyped-call]
        return outputs

    def run(self, x: Tensor, member: int | None = None) -> Pass:
        """`forward` of all members or of one, for a caller that works out its own gradients."""
        parameters = self.in_order if member is None else [parameter[member] for parameter in self.in_order]
        return Pass(self._style, x, parameters)

    def _plainly(self, x: Tensor) -> Tensor:
        for depth, layer in enumerate(self):
            if depth and self._style.layer_norm:
                x = nn.functional.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_FLOOR)
            x = layer(self._style.activation.plain(x) if depth else x)
        return x
