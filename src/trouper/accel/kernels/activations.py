"""Writing code for what lies between two layers, forwards and backwards. Each function takes one row."""

import math
from collections.abc import Callable
from typing import NamedTuple

from trouper.accel.constants import LEAKY_SLOPE, SELU_ALPHA, SELU_SCALE
from trouper.accel.kernels.code import Code
from trouper.accel.kernels.functions import exp, expm1, normal_cdf, sigmoid, softplus, tanh
from trouper.accel.kernels.values import Value


class Activation(NamedTuple):
    forward: Callable[[Code, Value], Value]
    backward: Callable[[Code, Value, Value], Value]  # from the output's gradient, and the output or else the input
    needs_input: bool = False


def _silu_backward(code: Code, gradient: Value, x: Value) -> Value:
    gate = sigmoid(code, x)
    return gradient * gate * (x - x * gate + 1)


def _gelu_backward(code: Code, gradient: Value, x: Value) -> Value:
    density = exp(code, x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return gradient * code.multiply_add(x, density, normal_cdf(code, x))


def _mish_backward(code: Code, gradient: Value, x: Value) -> Value:
    gate = tanh(code, softplus(code, x))
    return gradient * (gate + x * sigmoid(code, x) * (code.constant(1) - gate * gate))


ACTIVATIONS = {
    "tanh": Activation(tanh, lambda code, g, y: g - g * y * y),
    "relu": Activation(lambda code, x: x.at_least(0), lambda code, g, y: code.constant(0).if_below(y, g, 0)),
    "leaky_relu": Activation(
        lambda code, x: x.if_below(0, x * LEAKY_SLOPE, x),
        lambda code, g, y: code.constant(0).if_below(y, g, g * LEAKY_SLOPE),
    ),
    "elu": Activation(
        lambda code, x: x.if_below(0, expm1(code, x), x),
        lambda code, g, y: y.if_below(0, code.multiply_add(g, y, g), g),
    ),
    "selu": Activation(
        lambda code, x: x.if_below(0, expm1(code, x) * SELU_ALPHA, x) * SELU_SCALE,
        lambda code, g, y: g * code.constant(0).if_below(y, SELU_SCALE, y + SELU_SCALE * SELU_ALPHA),
    ),
    "silu": Activation(lambda code, x: x * sigmoid(code, x), _silu_backward, needs_input=True),
    "gelu": Activation(lambda code, x: x * normal_cdf(code, x), _gelu_backward, needs_input=True),
    "mish": Activation(lambda code, x: x * tanh(code, softplus(code, x)), _mish_backward, needs_input=True),
}


def activate(code: Code, name: str, source: Value, out: Value, width: int) -> None:
    with code.vectors_of(code.lanes * code.cpu.registers // 8):
        for at, count in code.pieces(width):
            code.store(out + at, ACTIVATIONS[name].forward(code, _fresh(code, source + at, count)), count)


def deactivate(code: Code, name: str, gradient: Value, kept: Value, out: Value, width: int) -> None:
    """From the `gradient` of the outputs, that of the inputs. What was `kept` is the outputs, or else the inputs."""
    for at, count in code.pieces(width):
        found = ACTIVATIONS[name].backward(code, _fresh(code, gradient + at, count), code.load(kept + at, count))
        code.store(out + at, found, count)


def standardise(code: Code, row: Value, width: int, floor: float) -> None:
    """In place. The number after the row becomes the factor by which it was scaled."""
    mean = _mean(code, width, row)
    for at, count in code.pieces(width):
        code.store(row + at, code.load(row + at, count) - mean, count)
    factor = code.constant(1) / code.square_root(_mean(code, width, row, row) + floor)
    for at, count in code.pieces(width):
        code.store(row + at, code.load(row + at, count) * factor, count)
    code.store(row + width, factor, 1)


def unstandardise(code: Code, gradient: Value, row: Value, width: int) -> None:
    """Turns the `gradient` of a standardised row into that of the row before."""
    mean, along, factor = _mean(code, width, gradient), _mean(code, width, gradient, row), code.load_one(row + width)
    for at, count in code.pieces(width):
        rest = code.load(gradient + at, count) - code.multiply_add(code.load(row + at, count), along, mean)
        code.store(gradient + at, rest * factor, count)


def _fresh(code: Code, address: Value, count: int) -> Value:
    """Adding zero keeps LLVM from writing back only the changed numbers, by a masked store, which is slow on AMD."""
    return code.load(address, count) + 0


def _mean(code: Code, width: int, row: Value, factors: Value | None = None) -> Value:
    total = code.variable()
    for at, count in code.pieces(width):
        numbers = code.load(row + at, count)
        total.value += numbers * code.load(factors + at, count) if factors else numbers
    return code.total(total.value) * (1 / width)
