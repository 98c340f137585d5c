"""A multilayer perceptron whose backward pass is written out."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from trouper.kernels.code import this_cpu
from trouper.kernels.dense import Dense
from trouper.networks.passes import ACTIVATIONS, Pass, start_pass
from trouper.networks.settings import LAYER_NORM_FLOOR


class _WithAutograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mlp: "Mlp", x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.run = mlp.run(x)
        ctx.save_for_backward(*parameters)
        return ctx.run.outputs.detach()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients, for_inputs = [p.new_empty(p.shape) for p in ctx.saved_tensors], ctx.needs_input_grad[1]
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
        self._shape = Dense(tuple(sizes), activation, LAYER_NORM_FLOOR if layer_norm else None, this_cpu())
        self._bf16 = bf16
        self.plain = False  # see `Model.use_plain_layers`

    @cached_property
    def in_order(self) -> list[Tensor]:
        """Its parameters. Move it to its device first."""
        return list(self.parameters())

    def forward(self, x: Tensor) -> Tensor:
        """Maps [N, inputs] to [N, outputs], or to [members, N, outputs]."""
        if self.plain or torch.compiler.is_exporting():
            return self._plainly(x)
        if not torch.is_grad_enabled():
            return start_pass(self._shape, self._bf16, x, self.in_order, keep=False).outputs
        outputs: Tensor = _WithAutograd.apply(self, x, *self.in_order)  # type: ignore[no-untyped-call]
        return outputs

    def run(self, x: Tensor, member: int | None = None) -> Pass:
        """`forward` of all members or of one, for a caller that works out its own gradients."""
        parameters = self.in_order if member is None else [parameter[member] for parameter in self.in_order]
        return start_pass(self._shape, self._bf16, x, parameters)

    def _plainly(self, x: Tensor) -> Tensor:
        for depth, layer in enumerate(self):
            if depth and self._shape.norm_floor:
                x = nn.functional.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_FLOOR)
            x = layer(ACTIVATIONS[self._shape.activation].plain(x) if depth else x)
        return x
