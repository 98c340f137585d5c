"""The kernels for a whole MLP and for a stack of convolutions, as nodes of autograd's graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trouper.accel.calls import are_wanted, launch
from trouper.accel.kernels import dense, pictures
from trouper.accel.kernels.code import SLACK
from trouper.accel.kernels.compiler import this_cpu
from trouper.accel.kernels.dense import Dense
from trouper.accel.kernels.pictures import Image, Layer, Stack
from trouper.spaces import Leaf

_LEAST_SPLIT_WIDTH = 128

Plain = Callable[[Tensor, Sequence[Tensor]], Tensor]
"""The same layers in torch's operations, from their inputs and parameters. Second derivatives go through it."""


def dense_layers(shape: Dense, plain: Plain, x: Tensor, parameters: Sequence[Tensor], constants: int = 0) -> Tensor:
    """Maps [N, inputs] to [N, outputs], or to [members, N, outputs] if the parameters have that further axis.

    The gradient of the first `constants` columns of the inputs is left at zero.
    """
    x, parameters = x.contiguous(), [parameter.contiguous() for parameter in parameters]
    if torch.is_grad_enabled() and any(own.requires_grad for own in (x, *parameters)):
        outputs: Tensor = _Dense.apply(shape, plain, constants, x, *parameters)  # type: ignore[no-untyped-call]
        return outputs
    return _dense_forward(shape, x, parameters, keep=False)[0]


def _dense_forward(shape: Dense, x: Tensor, parameters: Sequence[Tensor], keep: bool) -> tuple[Tensor, Tensor]:
    room, members, rows = dense.room(shape), parameters[1].shape[:-1], len(x)
    outputs, weights = x.new_empty(*members, rows, shape.sizes[-1]), x.new_empty(room.weights)
    kept = x.new_empty(room.kept(members.numel(), rows) if keep else room.kept(1, 1))
    arguments: list[int | Tensor] = [members.numel(), rows, 1, keep, x, outputs, weights, kept, *parameters]
    launch(dense.forward(shape), arguments, [outputs, weights, kept], members.numel() * rows * shape.multiplications)
    return outputs, kept


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Dense, plain: Plain, constants: int, x: Tensor, *parameters: Tensor) -> Tensor:
        outputs, kept = _dense_forward(shape, x, parameters, keep=True)
        ctx.shape, ctx.plain, ctx.kept, ctx.varying = shape, plain, kept, range(constants, shape.sizes[0])
        ctx.save_for_backward(x, *parameters)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        shape, (x, *parameters) = ctx.shape, ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, None, None, *_differentiable_gradients(ctx.plain, x, parameters, gradient)
        is_learning, for_inputs = are_wanted(parameters), ctx.needs_input_grad[3]
        room, members = dense.room(shape), parameters[1].shape[:-1].numel()
        gradients = [own.new_empty(own.shape) for own in parameters] if is_learning else []
        grad_x, gradient = x.new_zeros(x.shape if for_inputs else (0,)), gradient.contiguous()
        for layers in _halves(shape) if is_learning else [range(0)]:
            columns, spare = ctx.varying if for_inputs and layers.start == 0 else range(0), x.new_empty(room.gradients)
            found = gradients[2 * layers.start : 2 * layers.stop]
            into = grad_x if columns else x.new_empty(0)
            arguments = members, len(x), x, ctx.kept, gradient, spare, into, *parameters, *found
            multiplications = members * len(x) * shape.multiplications * (1 + (len(layers) == len(shape.layers)))
            launch(dense.backward(shape, layers, columns), arguments, [spare, into, *found], multiplications)
        return None, None, None, grad_x if for_inputs else None, *(gradients or [None] * len(parameters))


def _halves(shape: Dense) -> list[range]:
    """Splits a wide network's layers into two groups, whose gradients two threads can work out side by side.

    The lower group needs the gradient to pass down through the last layer again, which is cheap if that is narrow.
    """
    depth = len(shape.layers)
    if depth == 3 and shape.sizes[1] >= max(_LEAST_SPLIT_WIDTH, 16 * shape.sizes[-1]):
        return [range(1), range(1, depth)]
    return [range(depth)]


def stack_of(leaf: Leaf, convolutions: Sequence[nn.Conv2d]) -> Stack:
    """Describes convolutions with ReLUs, which take the pictures of this leaf, to the kernels."""
    borders: list[Any] = [*(each.padding for each in convolutions), (0, 0)]
    channels, height, width = leaf.picture_shape
    inner, layers = leaf.shape[-1] if leaf.channels == "last" else 1, []
    before = Image(channels // inner, height, width, inner, borders[0])
    for convolution, border in zip(convolutions, borders[1:], strict=True):
        kernel, stride = convolution.kernel_size[0], convolution.stride[0]
        sides = zip((before.height, before.width), before.border, strict=True)
        height, width = ((side + 2 * edge - kernel) // stride + 1 for side, edge in sides)
        after = Image(1, height, width, convolution.out_channels, border)
        layers.append(Layer(before, after, kernel, stride))
        before = after
    return Stack(tuple(layers), leaf.scale, this_cpu())


def convolutions(stack: Stack, plain: Plain, images: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Maps pictures of bytes or float32, in their leaf's own shape, to flat features with the channels last."""
    assert math.prod(images.shape[1:]) == stack.layers[0].before._replace(border=(0, 0)).size
    stack, keep = stack._replace(holds_bytes=images.dtype == torch.uint8), torch.is_grad_enabled()
    parameters = [parameter.contiguous() for parameter in parameters]
    features: Tensor = _Convolutions.apply(stack, plain, keep, images.contiguous(), *parameters)  # type: ignore[no-untyped-call]
    return features


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, plain: Plain, keep: bool, images: Tensor, *parameters: Tensor) -> Tensor:
        count, new = len(images), parameters[0].new_empty
        outputs, spare = new(count, stack.layers[-1].after.size), new(stack.spare)
        kept = new((count if keep else 1) * stack.kept + SLACK)
        ctx.stack, ctx.plain, ctx.kept = stack, plain, kept
        ctx.multiplications = count * sum(math.prod(layer.sizes) for layer in stack.layers)
        arguments: list[int | Tensor] = [count, keep, images, outputs, spare, kept, *parameters]
        launch(pictures.forward(stack), arguments, [outputs, spare, kept], ctx.multiplications)
        ctx.save_for_backward(images, outputs, *parameters)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stack, (images, outputs, *parameters) = ctx.stack, ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, None, None, *_differentiable_gradients(ctx.plain, images, parameters, gradient)
        weights, spare = parameters[::2], outputs.new_empty(stack.spare)
        found = [own.new_zeros(*shape, len(own)) for own in weights for shape in (own.shape[1:], ())]
        turned = [weight.permute(2, 0, 3, 1).contiguous() for weight in weights]
        arguments = len(images), images, outputs, gradient.contiguous(), spare, ctx.kept, *turned, *found
        launch(pictures.backward(stack), arguments, [spare, *found], 2 * ctx.multiplications)
        return None, None, None, None, *(own.movedim(-1, 0).contiguous() for own in found)


def _differentiable_gradients(
    plain: Plain, x: Tensor, parameters: Sequence[Tensor], gradient: Tensor
) -> list[Tensor | None]:
    """Gives the gradients of the inputs and the parameters, for a caller that will differentiate them again."""
    given = [own.view_as(own) for own in (x, *parameters)]  # so that only the paths through these layers count
    wanted = [own for own in given if own.requires_grad]
    found = iter(torch.autograd.grad(plain(given[0], given[1:]), wanted, gradient, create_graph=True))
    return [next(found) if own.requires_grad else None for own in given]
