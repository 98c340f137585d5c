"""A whole MLP's forward pass as one kernel, and its backward pass as another.

Rows go through all of the layers a tile at a time, so what lies between them stays in the cache. A row's outputs
don't depend on the other rows, so an actor's few give the very bits that the learner's many do.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from trouper.accel.kernels import sparse
from trouper.accel.kernels.activations import ACTIVATIONS, activate, deactivate, standardise, unstandardise
from trouper.accel.kernels.caching import cached
from trouper.accel.kernels.code import SLACK, Code
from trouper.accel.kernels.compiler import Cpu, Kernel
from trouper.accel.kernels.matrices import (
    Matrix,
    Sizes,
    add_columns,
    clear,
    multiply,
    multiply_narrow,
    nonzero_rows,
    padded,
    transpose,
)
from trouper.accel.kernels.values import Value, Whole

_MOST_WEIGHTS = 2**20
_MOST_NARROW = 2  # outputs, for a last layer that is done as dot products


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
    def tile(self) -> int:
        """The number of rows that go through the layers together, which is a multiple of each product's block."""
        return 2 * sparse.DEPTH if self.activation == "relu" else 96

    @property
    def multiplications(self) -> int:
        """Roughly those of one row's forward pass. About half of a ReLU's outputs are zero."""
        sizes = enumerate(self.layers)
        return sum(before * max(8, after) // (1 + self.has_sparse_inputs(layer)) for layer, (before, after) in sizes)

    def has_sparse_inputs(self, layer: int) -> bool:
        return self.activation == "relu" and layer > 0 and self.sizes[layer + 1] >= sparse.LEAST_COLUMNS

    def has_sparse_gradient(self, layer: int) -> bool:
        """Whether the gradient of a layer's outputs is zero wherever a ReLU is."""
        is_masked = self.activation == "relu" and not self.norm_floor and layer < len(self.layers) - 1
        return is_masked and self.sizes[layer + 1] > 1

    @property
    def is_small(self) -> bool:
        """A larger network comes from main memory for each tile, and then BLAS is quicker."""
        return room(self).weights <= _MOST_WEIGHTS


class Room(NamedTuple):
    """How many float32 the kernels need beside their inputs and results."""

    weights: int  # of one member, transposed
    tile: int  # for a tile's hidden layers
    gradients: int
    tile_rows: int

    def kept(self, members: int, rows: int) -> int:
        return members * -(rows // -self.tile_rows) * self.tile + SLACK


@cache
def room(dense: Dense) -> Room:
    gradients = 2 * dense.tile * padded(max(dense.sizes[1:]))
    return Room(
        _weight_starts(dense)[-1] + SLACK, dense.tile * sum(_hidden_steps(dense)), gradients + SLACK, dense.tile
    )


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
    turned = turned[:-1] if sizes[-1] <= _MOST_NARROW else turned
    for member in code.range(members):
        own = _member(dense.layers, parameters, member)
        for _ in code.range(fresh):
            for (before, after), (weight, _bias), out in zip(dense.layers, own, turned, strict=False):
                transpose(code, weight, out, after, before)
        for first in code.range(rows, dense.tile):
            count, x = (rows - first).at_most(dense.tile), Matrix(inputs, sizes[0]).moved(first)
            hidden = _hidden(dense, kept + _tile_start(dense, rows, member, first) * keep)
            last = Matrix(outputs, sizes[-1]).moved(member * rows + first)
            for layer, (before, after) in enumerate(dense.layers):
                sums, active = hidden[layer] if layer < len(hidden) else (last, last)
                (weight, bias), shape = own[layer], (count, before, after)
                if layer == len(turned):
                    multiply_narrow(code, x, weight, sums, shape, bias)
                elif dense.has_sparse_inputs(layer):
                    sparse.multiply_sparse(code, x, turned[layer], sums, shape, Matrix(bias, 0), dense.tile)
                else:
                    multiply(code, x, turned[layer], sums, shape, Matrix(bias, 0))
                for row in code.range(count) if layer < len(hidden) else ():
                    if dense.norm_floor:
                        standardise(code, sums.at(row), after, dense.norm_floor)
                    activate(code, dense.activation, sums.at(row), active.at(row), after)
                x = active
    return code.compiled()


@cached
def backward(dense: Dense, learning: range, for_inputs: range) -> Kernel:
    """Gives kernel(members, rows, inputs, kept, gradient, spare, grad_inputs, *parameters, *gradients).

    From the outputs' `gradient`, it sets the `gradients` of the parameters of the `learning` layers, and adds every
    member's gradient of the columns `for_inputs` to `grad_inputs`. If no layer is learning, it skips rows with no
    gradient: SAC's policy has one only from the lowest critic.
    """
    code, depth, sizes, tile = Code(dense.cpu), len(dense.layers), dense.sizes, dense.tile
    members, rows = code.wholes(2)
    inputs, kept, gradient, spare, grad_inputs, *rest = code.addresses(5 + 2 * (depth + len(learning)))
    kept, spare, step = code.aligned(kept), code.aligned(spare), padded(max(sizes[1:]))
    zeros, lowest = Matrix(code.scratch(step), 0), 0 if for_inputs else learning.start
    clear(code, zeros.start, step)

    def product(layer: int, left: Matrix, right: Matrix, out: Matrix, shape: Sizes, plus: Matrix | None) -> None:
        if dense.has_sparse_gradient(layer) and shape[2] >= sparse.LEAST_COLUMNS:
            sparse.multiply_sparse(code, left, right, out, shape, plus or zeros, max(tile, sizes[layer + 1]))
        else:
            multiply(code, left, right, out, shape, plus)

    for member in code.range(members):
        own = _member(dense.layers, rest[: 2 * depth], member)
        into = _member([dense.layers[layer] for layer in learning], rest[2 * depth :], member)
        for layer, (weight, bias) in zip(learning, into, strict=True):
            clear(code, weight.start, sizes[layer] * sizes[layer + 1])
            clear(code, bias, sizes[layer + 1])
        for first in code.range(rows, tile):
            count, above = (rows - first).at_most(tile), Matrix(gradient, sizes[-1]).moved(member * rows + first)
            count, picks = (count, None) if learning else nonzero_rows(code, above, count, tile, sizes[-1])
            above = above._replace(picks=picks)
            hidden = _hidden(dense, kept + _tile_start(dense, rows, member, first), picks)
            for layer in reversed(range(lowest, depth)):
                before, after = dense.layers[layer]
                if layer in learning:
                    x = hidden[layer - 1][1] if layer else Matrix(inputs, before).moved(first)
                    weight, bias = into[layer - learning.start]
                    product(layer, above.transposed, x, weight, (after, count, before), weight)
                    add_columns(code, above, bias, count, after)
                if layer > lowest:
                    below, (sums, active) = Matrix(spare + layer % 2 * tile * step, padded(before)), hidden[layer - 1]
                    product(layer, above, own[layer][0], below, (count, after, before), None)
                    saved = sums if ACTIVATIONS[dense.activation].needs_input else active
                    for row in code.range(count):
                        deactivate(code, dense.activation, below.at(row), saved.at(row), below.at(row), before)
                        if dense.norm_floor:
                            unstandardise(code, below.at(row), sums.at(row), before)
                    above = below
            if for_inputs:
                out = Matrix(grad_inputs + first * sizes[0] + for_inputs.start, sizes[0], picks=picks)
                product(0, above, own[0][0].moved(0, for_inputs.start), out, (count, sizes[1], len(for_inputs)), out)
    return code.compiled()


def _member(layers: list[tuple[int, int]], parameters: list[Value], member: Value) -> list[tuple[Matrix, Value]]:
    return [
        (Matrix(weight, before).moved(member * after), bias + member * after)
        for (before, after), weight, bias in zip(layers, parameters[::2], parameters[1::2], strict=True)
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
    found = [Matrix(tile + dense.tile * at, step, picks=picks) for at, step in zip(starts, steps, strict=False)]
    return list(zip(found[::2], found[1::2], strict=True) if dense.keeps_sums else zip(found, found, strict=True))


def _tile_start(dense: Dense, rows: Value, member: Value, first: Value) -> Value:
    return (member * ((rows + (dense.tile - 1)) // dense.tile) + first // dense.tile) * room(dense).tile
