"""Samples from a replay, as minibatches of tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trouper.arrays import Array, aligned_empty, mapped
from trouper.devices.base import Device
from trouper.networks.encoder import Inputs
from trouper.networks.model import Model
from trouper.replay.messages import SampleBatch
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


class Samples(NamedTuple):
    """Whole minibatches end to end, with raw observations."""

    observations: dict[str, Tensor]
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    next_observations: dict[str, Tensor]
    priorities: Tensor


def importance_weights(priorities: Tensor, beta: float) -> Tensor:
    """(size * probability) ** -beta for minibatches [..., N], over the largest of each minibatch.

    The size and the total priority cancel, so it doesn't matter which shard a sample came from.
    """
    return (priorities / priorities.amin(-1, keepdim=True)) ** -beta


def windows(model: Model, count: int, size: int) -> Iterator[range]:
    """Splits `count` minibatches' samples. Encoding several at a time is quick, and keeps images small until needed."""
    at_once = size * max(1, _FEATURES_AT_ONCE // (size * model.spaces.features))
    return (range(start, min(start + at_once, count * size)) for start in range(0, count * size, at_once))


def gather(draws: Sequence[SampleBatch], places: range, device: Device) -> Samples:
    """The replay shards' samples at some of a round's places."""
    rows = [slice(*np.searchsorted(draw.places, (places.start, places.stop))) for draw in draws]

    def join(arrays: Sequence[Array]) -> Array:
        joined = aligned_empty((len(places), *arrays[0].shape[1:]), arrays[0].dtype)
        for draw, some, array in zip(draws, rows, arrays, strict=True):
            joined[draw.places[some] - places.start] = array[some]
        return joined

    parts = [draw.transitions for draw in draws]
    now, later = (
        {name: join([getattr(part, field)[name] for part in parts]) for name in parts[0].observations}
        for field in ("observations", "next_observations")
    )
    columns = (join([getattr(part, field) for part in parts]) for field in ("actions", "rewards", "discounts"))
    return Samples(*device.upload((now, *columns, later, join([draw.priorities for draw in draws]))))


def minibatches(samples: Samples, model: Model, size: int, own: slice, beta: float) -> Iterator[Minibatch]:
    """This learner's `own` rows of each minibatch."""
    weights = importance_weights(samples.priorities.view(-1, size), beta)[:, own]
    count, rows = weights.shape
    now, actions, rewards, discounts, later, _ = mapped(
        lambda x: x.unflatten(0, (count, size))[:, own].flatten(0, 1), samples
    )
    whole = Minibatch(
        model.encode(now),
        now.get(MASK),
        actions if actions.is_floating_point() else actions.long(),
        rewards / model.reward_divisor,
        discounts,
        model.encode(later),
        later.get(MASK),
        weights.flatten() / rows,
    )
    for first in range(0, count * rows, rows):
        yield mapped(lambda column: column if column is None else column[first : first + rows], whole)  # noqa: B023
