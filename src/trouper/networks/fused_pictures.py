"""The Nature CNN on a CPU, with its convolutions in compiled kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from trouper.kernels import pictures as kernels
from trouper.kernels.code import SLACK, this_cpu
from trouper.kernels.pictures import Image, Layer, Stack
from trouper.networks.passes import addresses
from trouper.spaces import Leaf

READABLE = (torch.uint8, torch.float32)


def stack_of(leaf: Leaf, network: nn.Module) -> Stack:
    convolutions: list[Any] = [layer for layer in network.children() if isinstance(layer, nn.Conv2d)]
    borders, (channels, height, width) = [*(each.padding for each in convolutions), (0, 0)], leaf.picture_shape
    inner, layers = leaf.shape[-1] if leaf.channels == "last" else 1, []
    before = Image(channels // inner, height, width, inner, borders[0])
    for convolution, border in zip(convolutions, borders[1:], strict=True):
        kernel, stride = convolution.kernel_size[0], convolution.stride[0]
        sides = zip((before.height, before.width), before.border, strict=True)
        height, width = ((side + 2 * edge - kernel) // stride + 1 for side, edge in sides)
        layers.append(
            Layer(before, before := Image(1, height, width, convolution.out_channels, border), kernel, stride)
        )
    return Stack(tuple(layers), leaf.scale, this_cpu())


def fused_features(stack: Stack, network: nn.Module, pictures: Tensor) -> Tensor:
    """What the network gives for pictures of a `READABLE` dtype, in their leaf's own shape."""
    *parameters, weight, bias = network.parameters()
    stack, keep = stack._replace(of_bytes=pictures.dtype == torch.uint8), torch.is_grad_enabled()
    convolved = _Convolutions.apply(stack, keep, pictures.contiguous(), *parameters)  # type: ignore[no-untyped-call]
    return nn.functional.linear(convolved, weight, bias).relu_()


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, keep: bool, pictures: Tensor, *parameters: Tensor) -> Tensor:
        count, new = len(pictures), parameters[0].new_empty
        assert pictures.shape[1:].numel() == stack.layers[0].before._replace(border=(0, 0)).size
        outputs, spare = new(count, stack.layers[-1].after.size), new(stack.spare)
        kept = new((count if keep else 1) * stack.kept + SLACK)
        kernels.forward(stack)(count, keep, pictures.data_ptr(), *addresses([outputs, spare, kept, *parameters]))
        ctx.stack = stack
        ctx.save_for_backward(pictures, outputs, kept, *parameters[::2])
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stack, (pictures, outputs, kept, *weights) = ctx.stack, ctx.saved_tensors
        found = [own.new_zeros(*shape, len(own)) for own in weights for shape in (own.shape[1:], ())]
        turned = [weight.permute(2, 0, 3, 1).contiguous() for weight in weights]
        tensors = outputs, gradient.contiguous(), outputs.new_empty(stack.spare), kept, *turned, *found
        kernels.backward(stack)(len(pictures), pictures.data_ptr(), *addresses(tensors))
        return None, None, None, *(own.movedim(-1, 0).contiguous() for own in found)
