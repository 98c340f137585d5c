"""A whole MLP's forward pass as one kernel, and its backward pass as another.

Rows go through all of the layers a tile at a time, so what lies between them stays in the cache. A row's outputs
don't depend on the other rows, so an actor's few give the very bits that the learner's many do.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from trouper.accel.kernels.activations import ACTIVATIONS, activate, deactivate, standardise, unstandardise
from trouper.accel.kernels.caching import cached
from trouper.accel.kernels.code import SLACK, Code, Value, Whole
from trouper.accel.kernels.compiler import Cpu, Kernel
from trouper.accel.kernels.matrices import Matrix, add_columns, clear, multiply, nonzero_rows, padded, transpose

_TILE = 96  # rows
_MOST_WEIGHTS = 2**17


class Dense(NamedTuple):
    """Each layer's parameters are a contiguous weight [members, outputs, inputs] and bias [members, outputs]."""

    sizes: tuple[int, ...]
    activation: str
    norm_floor: float | None  # of the variance, if hidden layers are standardised before their activation
    cpu: Cpu

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(pairwise(self.sizes))

    @property
    def keeps_sums(self) -> bool:
        """Whether the backward pass needs each hidden layer as it was before its activation."""
        return bool(self.norm_floor) or ACTIVATIONS[self.activation].needs_input

    @property
    def is_small(self) -> bool:
        """A larger network leaves the cache between tiles, and then BLAS is quicker."""
        return room(self).weights <= _MOST_WEIGHTS


class Room(NamedTuple):
    """How many float32 the kernels need beside their inputs and results."""

    weights: int  # of one member, transposed
    tile: int  # for a tile's hidden layers
    gradients: int

    def kept(self, members: int, rows: int) -> int:
        return members * -(rows // -_TILE) * self.tile + SLACK


@cache
def room(dense: Dense) -> Room:
    gradients = 2 * _TILE * padded(max(dense.sizes[1:]))
    return Room(_weight_starts(dense)[-1] + SLACK, _TILE * sum(_hidden_steps(dense)), gradients + SLACK)


@cached
def forward(dense: Dense) -> Kernel:
    """Gives kernel(members, rows, fresh, keep, inputs, outputs, weights, kept, *parameters).

    Inputs are [rows, size] and outputs [members, rows, size]. Unless `fresh` is 1, `weights` must be as the last call
    left them, for one member. Unless `keep` is 1, as `backward` needs, `kept` needs room for only one row.
    """
    code, sizes = Code(dense.cpu), dense.sizes
    members, rows, fresh, keep = code.wholes(4)
    inputs, outputs, weights, kept, *parameters = code.addresses(4 + 2 * len(dense.layers))
    weights, kept = code.aligned(weights), code.aligned(kept)
    turned = [Matrix(weights + at, padded(size)) for at, size in zip(_weight_starts(dense), sizes[1:], strict=False)]
    for member in code.range(members):
        own = _member(dense, parameters, member)
        for _ in code.range(fresh):
            for (before, after), (weight, _bias), out in zip(dense.layers, own, turned, strict=True):
                transpose(code, weight, out, after, before)
        for first in code.range(rows, _TILE):
            count, x = (rows - first).at_most(_TILE), Matrix(inputs, sizes[0]).moved(first)
            hidden = _hidden(dense, kept + _tile_start(dense, rows, member, first) * keep)
            last = Matrix(outputs, sizes[-1]).moved(member * rows + first)
            for layer, (before, after) in enumerate(dense.layers):
                sums, active = hidden[layer] if layer < len(hidden) else (last, last)
                multiply(code, x, turned[layer], sums, (count, before, after), Matrix(own[layer][1], 0))
                for row in code.range(count) if layer < len(hidden) else ():
                    if dense.norm_floor:
                        standardise(code, sums.at(row), after, dense.norm_floor)
                    activate(code, dense.activation, sums.at(row), active.at(row), after)
                x = active
    return code.compiled()


@cached
def backward(dense: Dense, learning: bool, for_inputs: bool) -> Kernel:
    """Gives kernel(members, rows, inputs, kept, gradient, spare, grad_inputs, *parameters, *their gradients).

    From the outputs' `gradient`, it sets the parameters' if it is `learning`, and adds every member's gradient of
    the inputs to `grad_inputs` if it is `for_inputs`. Unless it is `learning`, it skips rows with no gradient: SAC's
    policy has one only from the lowest critic.
    """
    code, depth, sizes = Code(dense.cpu), len(dense.layers), dense.sizes
    members, rows = code.wholes(2)
    inputs, kept, gradient, spare, grad_inputs, *rest = code.addresses(5 + 2 * depth * (1 + learning))
    kept, spare, step = code.aligned(kept), code.aligned(spare), padded(max(sizes[1:]))
    for member in code.range(members):
        own, into = _member(dense, rest[: 2 * depth], member), _member(dense, rest[2 * depth :], member)
        for (before, after), (weight, bias) in zip(dense.layers, into, strict=False):
            clear(code, weight.start, before * after)
            clear(code, bias, after)
        for first in code.range(rows, _TILE):
            count, above = (rows - first).at_most(_TILE), Matrix(gradient, sizes[-1]).moved(member * rows + first)
            count, picks = (count, None) if learning else nonzero_rows(code, above, count, _TILE, sizes[-1])
            above = above._replace(picks=picks)
            hidden = _hidden(dense, kept + _tile_start(dense, rows, member, first), picks)
            for layer, (before, after) in reversed(list(enumerate(dense.layers))):
                if learning:
                    x = hidden[layer - 1][1] if layer else Matrix(inputs, before).moved(first)
                    multiply(code, above.transposed, x, into[layer][0], (after, count, before), into[layer][0])
                    add_columns(code, above, into[layer][1], count, after)
                if layer:
                    below, (sums, active) = Matrix(spare + layer % 2 * _TILE * step, padded(before)), hidden[layer - 1]
                    multiply(code, above, own[layer][0], below, (count, after, before))
                    saved = sums if ACTIVATIONS[dense.activation].needs_input else active
                    for row in code.range(count):
                        deactivate(code, dense.activation, below.at(row), saved.at(row), below.at(row), before)
                        if dense.norm_floor:
                            unstandardise(code, below.at(row), sums.at(row), before)
                    above = below
            if for_inputs:
                out = Matrix(grad_inputs + first * sizes[0], sizes[0], picks=picks)
                multiply(code, above, own[0][0], out, (count, sizes[1], sizes[0]), out)
    return code.compiled()


def _member(dense: Dense, parameters: list[Value], member: Value) -> list[tuple[Matrix, Value]]:
    return [
        (Matrix(weight, before).moved(member * after), bias + member * after)
        for (before, after), weight, bias in zip(dense.layers, parameters[::2], parameters[1::2], strict=False)
    ]


def _weight_starts(dense: Dense) -> list[int]:
    return list(accumulate((before * padded(after) for before, after in dense.layers), initial=0))


def _hidden_steps(dense: Dense) -> list[int]:
    """A layer that keeps its sums has a second matrix, with a further column for the factor that standardised it."""
    return [padded(size + more) for size in dense.sizes[1:-1] for more in ((1, 0) if dense.keeps_sums else (0,))]


def _hidden(dense: Dense, tile: Value, picks: Callable[[Whole], Whole] | None = None) -> list[tuple[Matrix, Matrix]]:
    """Where each hidden layer is before its activation, and after it."""
    steps = _hidden_steps(dense)
    starts = accumulate(steps, initial=0)
    found = [Matrix(tile + _TILE * at, step, picks=picks) for at, step in zip(starts, steps, strict=False)]
    return list(zip(found[::2], found[1::2], strict=True) if dense.keeps_sums else zip(found, found, strict=True))


def _tile_start(dense: Dense, rows: Value, member: Value, first: Value) -> Value:
    return (member * ((rows + (_TILE - 1)) // _TILE) + first // _TILE) * room(dense).tile
