"""Writing code for what lies between two layers, forwards and backwards. Each function takes one row."""

from collections.abc import Callable
from typing import NamedTuple

from trouper.kernels.code import Code, Value
from trouper.kernels.functions import expm1, tanh


class _Activation(NamedTuple):
    forward: Callable[[Code, Value], Value]
    backward: Callable[[Code, Value, Value], Value]  # from the output's gradient, and the output


_ACTIVATIONS = {
    "tanh": _Activation(tanh, lambda code, g, y: g - g * y * y),
    "relu": _Activation(lambda code, x: x.at_least(0), lambda code, g, y: code.constant(0).if_below(y, g, 0)),
    "elu": _Activation(
        lambda code, x: x.if_below(0, expm1(code, x), x),
        lambda code, g, y: y.if_below(0, code.multiply_add(g, y, g), g),
    ),
}


def activate(code: Code, name: str, source: Value, out: Value, width: int) -> None:
    with code.widened(code.cpu.registers // 8):
        for at, count in code.pieces(width):
            code.store(out + at, _ACTIVATIONS[name].forward(code, code.load(source + at, count)), count)


def deactivate(code: Code, name: str, gradient: Value, outputs: Value, out: Value, width: int) -> None:
    """From the `gradient` of the outputs, that of the inputs."""
    for at, count in code.pieces(width):
        found = _ACTIVATIONS[name].backward(code, code.load(gradient + at, count), code.load(outputs + at, count))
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


def _mean(code: Code, width: int, row: Value, factors: Value | None = None) -> Value:
    total = code.variable()
    for at, count in code.pieces(width):
        numbers = code.load(row + at, count)
        total.value += numbers * code.load(factors + at, count) if factors else numbers
    return code.total(total.value) * (1 / width)
