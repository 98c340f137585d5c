"""An MLP's forward pass that keeps what its backward pass needs. Make and use one without autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from trouper.kernels import dense
from trouper.kernels.dense import Dense

_aten = torch.ops.aten


class Pass(Protocol):
    outputs: Tensor

    def backward(self, gradient: Tensor, into: Sequence[Tensor] | None, columns: slice | None = None) -> Tensor:
        """Writes the parameters' gradients `into` some tensors, and gives that of some `columns` of the inputs."""


def suits_kernels(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and torch.get_num_threads() == 1


def start_pass(shape: Dense, bf16: bool, x: Tensor, parameters: Sequence[Tensor], keep: bool = True) -> Pass:
    """Which kind follows from the job alone, so results repeat. It has no `backward` unless it is to `keep`."""
    if suits_kernels(x) and not bf16 and x.numel() and shape.is_small:
        return Fused(shape, x, parameters, keep)
    return Layered(shape, bf16, x, parameters)


class Fused:
    """One call of a compiled kernel each way, on one thread of a CPU."""

    def __init__(self, shape: Dense, x: Tensor, parameters: Sequence[Tensor], keep: bool) -> None:
        self._shape, self._x, self._parameters, room = shape, x.contiguous(), parameters, dense.room(shape)
        if x.shape[1:] != shape.sizes[:1]:
            raise ValueError(f"an MLP of {shape.sizes[0]} inputs was given {tuple(x.shape)}")
        rows, members = x.shape[0], parameters[1].shape[:-1]
        self._counts, self._keeps = (members.numel(), rows), keep
        self.outputs = x.new_empty(*members, rows, shape.sizes[-1])
        self._room = x.new_empty(max(room.weights, room.gradients) + room.kept(*(self._counts if keep else (1, 1))))
        spare = self._room.data_ptr()
        self._places = spare, spare + 4 * max(room.weights, room.gradients)
        ends = self._x.data_ptr(), self.outputs.data_ptr()
        dense.forward(shape)(*self._counts, 1, keep, *ends, *self._places, *addresses(parameters))

    def backward(self, gradient: Tensor, into: Sequence[Tensor] | None, columns: slice | None = None) -> Tensor:
        assert self._keeps
        assert gradient.shape == self.outputs.shape
        x, gradient, (spare, kept) = self._x, gradient.contiguous(), self._places
        wanted = range(x.shape[1])[columns or slice(0)]
        of_inputs = x.new_zeros(x.shape[0], len(wanted))
        places = x.data_ptr(), kept, *addresses([gradient]), spare, of_inputs.data_ptr()
        kernel = dense.backward(self._shape, bool(into), wanted)
        kernel(*self._counts, *places, *addresses(self._parameters), *addresses(into or ()))
        return of_inputs


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    assert all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors)
    return [tensor.data_ptr() for tensor in tensors]


class Activation(NamedTuple):
    """The first two work in place. `backward` takes the gradient and the activation's output."""

    forward: Callable[[Tensor], object]
    backward: Callable[[Tensor, Tensor], object]
    plain: Callable[[Tensor], Tensor]  # for export


ACTIVATIONS = {
    "tanh": Activation(torch.tanh_, lambda g, y: _aten.tanh_backward.grad_input(g, y, grad_input=g), torch.tanh),
    "relu": Activation(
        torch.relu_, lambda g, y: _aten.threshold_backward.grad_input(g, y, 0, grad_input=g), torch.relu
    ),
    "elu": Activation(
        nn.functional.elu_,
        lambda g, y: _aten.elu_backward.grad_input(g, 1, 1, 1, True, y, grad_input=g),
        nn.functional.elu,
    ),
}


class Layered:
    """In torch's operations: on a GPU, in bfloat16, on several threads, or for a large network."""

    def __init__(self, shape: Dense, bf16: bool, x: Tensor, parameters: Sequence[Tensor]) -> None:
        if bf16:  # The last layer stays in float32: PPO's ratio and small TD errors are differences of its outputs.
            parameters = [*(parameter.bfloat16() for parameter in parameters[:-2]), *parameters[-2:]]
        self._activation, self._weights, self._dtype = ACTIVATIONS[shape.activation], parameters[::2], x.dtype
        self._inputs, self._norms = list[Tensor](), list[tuple[Any, ...]]()
        if parameters[0].dim() == 3:
            x = x.expand(parameters[0].shape[0], -1, -1)
        for weight, bias in zip(self._weights, parameters[1::2], strict=True):
            if bf16:
                x = x.to(weight.dtype)
            if self._inputs and shape.norm_floor:
                normalised, *moments = torch.native_layer_norm(x, x.shape[-1:], None, None, shape.norm_floor)
                self._norms.append((x, x.shape[-1:], *moments))
                x = normalised
            if self._inputs:
                self._activation.forward(x)
            self._inputs.append(x)
            x = torch.baddbmm(bias[:, None], x, weight.mT) if x.dim() == 3 else nn.functional.linear(x, weight, bias)
        self.outputs = x

    def backward(self, gradient: Tensor, into: Sequence[Tensor] | None, columns: slice | None = None) -> Tensor:
        for layer in reversed(range(len(self._weights))):
            inputs, weight = self._inputs[layer], self._weights[layer]
            if gradient.dtype != weight.dtype:
                gradient = gradient.to(weight.dtype)
            if into and inputs.dtype == self._dtype:
                torch.matmul(gradient.mT, inputs, out=into[2 * layer])
            elif into:
                into[2 * layer].copy_(gradient.mT @ inputs)
            if into:
                torch.sum(gradient, -2, dtype=self._dtype, out=into[2 * layer + 1])
            if layer:
                gradient = gradient @ weight
                self._activation.backward(gradient, inputs)
            if layer and self._norms:
                wanted = (True, False, False)
                gradient = _aten.native_layer_norm_backward(gradient, *self._norms[layer - 1], None, None, wanted)[0]
        if columns is None:
            return gradient[:0]
        gradient = (gradient @ self._weights[0][..., columns]).to(self._dtype)
        return gradient.sum(0) if gradient.dim() == 3 else gradient
