"""A round's draws from the replay shards, as minibatches of tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trouper.arrays import Array
from trouper.networks.encoder import Inputs
from trouper.networks.model import Model
from trouper.networks.tensors import empty_for
from trouper.replay.messages import Draw
from trouper.spaces import MASK

_FEATURES_AT_ONCE = 2**20


class Minibatch(NamedTuple):
    """Fields are [N, ...] and as in `Transitions`, with the observations encoded."""

    inputs: Inputs
    mask: Tensor | None
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_inputs: Inputs
    next_mask: Tensor | None
    shares: Tensor  # each sample's part in the critic's loss: its importance weight, over N


def importance_weights(priorities: Tensor, beta: float) -> Tensor:
    """(size * probability) ** -beta for minibatches [..., N], over the largest of each minibatch.

    The size and the total priority cancel, so it doesn't matter which shard a sample came from.
    """
    return (priorities / priorities.amin(-1, keepdim=True)) ** -beta


def minibatches(draws: Sequence[Draw], model: Model, count: int, size: int, beta: float) -> Iterator[Minibatch]:
    """The first `count`. They are encoded several at a time, which is quick and keeps images small until needed."""
    at_once = size * max(1, _FEATURES_AT_ONCE // (size * model.spaces.features))
    for start in range(0, count * size, at_once):
        yield from _encode(_Window(draws, start, min(start + at_once, count * size)), model, size, beta)


class _Window:
    """The samples at some of a round's places."""

    def __init__(self, draws: Sequence[Draw], start: int, stop: int) -> None:
        self.draws, self._start, self._size = draws, start, stop - start
        self._rows = [slice(*np.searchsorted(draw.places, (start, stop))) for draw in draws]

    def join(self, arrays: Sequence[Array]) -> Tensor:
        """Takes an array of each draw, and copies into torch's own memory, whose alignment is always the same."""
        joined = empty_for(arrays[0], (self._size, *arrays[0].shape[1:]))
        for draw, rows, array in zip(self.draws, self._rows, arrays, strict=True):
            joined.numpy()[draw.places[rows] - self._start] = array[rows]
        return joined


def _encode(window: _Window, model: Model, size: int, beta: float) -> Iterator[Minibatch]:
    parts = [draw.transitions for draw in window.draws]
    now = {name: window.join([part.observations[name] for part in parts]) for name in parts[0].observations}
    later = {name: window.join([part.next_observations[name] for part in parts]) for name in now}
    actions = window.join([part.actions for part in parts])
    weights = importance_weights(window.join([draw.priorities for draw in window.draws]).view(-1, size), beta)
    columns = (
        model.encode(now),
        now.get(MASK),
        actions if actions.is_floating_point() else actions.long(),
        window.join([part.rewards for part in parts]) / model.reward_scale,
        window.join([part.discounts for part in parts]),
        model.encode(later),
        later.get(MASK),
        weights.flatten() / size,
    )

    def pieces(column: Inputs | Tensor | None) -> Sequence[Inputs | Tensor | None]:
        if isinstance(column, dict):
            return [
                dict(zip(column, piece, strict=True))
                for piece in zip(*(v.split(size) for v in column.values()), strict=True)
            ]
        return [None] * len(weights) if column is None else column.split(size)

    return map(Minibatch._make, zip(*map(pieces, columns), strict=True))
