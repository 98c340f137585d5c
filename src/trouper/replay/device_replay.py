"""A replay buffer in tensors, which neither stores nor samples by way of the host."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trouper.arrays import State, Tree, on_host
from trouper.batches.trajectories import Trajectories
from trouper.batches.transitions import Samples
from trouper.devices.base import Device
from trouper.devices.tensors import torch_dtype
from trouper.replay.priorities import LEAST_ERROR
from trouper.replay.settings import ReplaySettings
from trouper.replay.shard import SEGMENT_BYTES
from trouper.spaces import MASK, Spaces

_UNIT = 2**20  # Priorities are whole numbers of its reciprocal: a GPU's running sums of floats don't repeat.
_PLACES = "places"  # of saved rows. Without it, they are a shard's first ones.


class DeviceReplay:
    """A ring of whole transitions for each env shard, time-major. A filler step takes a row of priority 0.

    `later` is the row of an episode's next step, or -1 where there is none, or none yet.
    """

    def __init__(
        self, spaces: Spaces, settings: ReplaySettings, sizes: Sequence[int], gamma: float, device: Device
    ) -> None:
        self._settings, self._sizes, self._gamma, self._device = settings, sizes, gamma, device
        self._slots = settings.capacity // sum(sizes)
        self._first_rows = [self._slots * first for first in accumulate(sizes, initial=0)]
        self._written = [0] * len(sizes)
        self._sealed: list[list[int]] = []  # for each saved segment that is in use, where each shard had got to
        self._segments_loaded = 0
        self._names, discrete = [leaf.name for leaf in spaces.leaves], spaces.action.kind == "discrete"
        shapes = {
            **{
                prefix + leaf.name: (leaf.shape, torch_dtype(leaf.numpy_dtype))
                for leaf in spaces.leaves
                for prefix in ("", "next ")
            },
            "action": ((), torch.int64) if discrete else ((spaces.columns,), torch.float32),
            "reward": ((), torch.float32),
            "discount": ((), torch.float32),
            "later": ((), torch.int64),
            "priority": ((), torch.int64),
        }
        self._columns = {
            name: torch.zeros(self._first_rows[-1], *shape, dtype=dtype, device=device.place)
            for name, (shape, dtype) in shapes.items()
        }
        self._new_priority = torch.full((), _UNIT, device=device.place)
        self._totals: Tensor | None = None  # the running sum of the priorities, until they change
        # For each shard, whether its envs' last steps go on. After an inexact resume, they may not.
        self._under_way = [torch.zeros(size, dtype=torch.bool, device=device.place) for size in sizes]

    def add(self, shard: int, batch: Trajectories) -> None:
        columns, length = self._columns, len(batch.valid)
        rows = self._rows(shard, self._written[shard] - 1, length + 1)
        previous, rows = rows[0], rows[1:]
        resumes = self._under_way[shard]
        for name in self._names:
            same = columns[f"next {name}"].index_select(0, previous) == batch.observations[name][0]
            resumes = resumes & same.reshape(len(same), -1).all(1)
        columns["later"].index_copy_(0, previous, rows[0].masked_fill(~resumes, -1))

        goes_on = batch.valid & ~batch.terminated & ~batch.truncated
        following = batch.next_observations
        if MASK in following:  # An env need not say what would have been legal after the end.
            following[MASK] = following[MASK] | ~following[MASK].any(2, keepdim=True)
        values = {
            **{name: batch.observations[name][:-1] for name in self._names},
            **{f"next {name}": following[name] for name in self._names},
            "action": batch.actions,
            "reward": batch.rewards,
            "discount": self._gamma * ~batch.terminated,
            "later": torch.cat([rows[1:].masked_fill(~goes_on[:-1], -1), torch.full_like(rows[:1], -1)]),
            "priority": self._new_priority * batch.valid,
        }
        for name, column in columns.items():
            column.index_copy_(0, rows.flatten(), values[name].flatten(0, 1))
        self._under_way[shard] = goes_on[-1]
        self._written[shard] += length
        self._totals = None

    def draw(self, count: int) -> Tensor:
        """Draws rows in proportion to their priorities, with replacement, from torch's global generator."""
        if self._totals is None:
            self._totals = self._columns["priority"].cumsum(0)
        totals = self._totals
        uniforms = torch.rand(count, dtype=torch.float64, device=totals.device)
        return torch.searchsorted(totals, (uniforms * totals[-1]).long().minimum(totals[-1] - 1), right=True)

    def samples(self, rows: Tensor) -> Samples:
        """Looks fewer steps ahead at the end of an episode, and at the newest steps."""

        def read(name: str, at: Tensor) -> Tensor:
            return self._columns[name].index_select(0, at)

        rewards, discounts, last = read("reward", rows), read("discount", rows), rows
        for _ in range(self._settings.n_step - 1):
            later = read("later", last)
            last = torch.where(goes_on := later >= 0, later, last)
            rewards = rewards + discounts * read("reward", last) * goes_on
            discounts = torch.where(goes_on, discounts * read("discount", last), discounts)
        now, then = {name: read(name, rows) for name in self._names}, {n: read(f"next {n}", last) for n in self._names}
        return Samples(now, read("action", rows), rewards, discounts, then, read("priority", rows) / _UNIT)

    def prioritise(self, rows: Tensor, errors: Tensor) -> None:
        """Where a row is given twice, the higher counts. New steps get the highest of these."""
        priorities = ((errors.double() + LEAST_ERROR) ** self._settings.alpha * _UNIT).nan_to_num_()
        priorities = priorities.clamp_(1, 2**62 // self._first_rows[-1]).long()
        self._columns["priority"].scatter_reduce_(0, rows, priorities, "amax", include_self=False)
        self._new_priority, self._totals = priorities.max(), None

    def size(self) -> Tensor:
        """How many steps can be sampled."""
        return (self._columns["priority"] > 0).sum()

    def seal(self) -> tuple[Tree | None, int]:
        """Gives the rows since the last segment as a new one, if they are enough, and how many segments are in use."""
        starts, segment = self._unsealed_from(), None
        rows = sum((end - start) * size for start, end, size in zip(starts, self._written, self._sizes, strict=True))
        if rows * sum(column[0].nbytes for column in self._columns.values()) >= SEGMENT_BYTES:
            parts = enumerate(self._unsealed())
            segment = {f"{shard}/{name}": values for shard, part in parts for name, values in part.items()}
            self._sealed.append(list(self._written))
        while self._sealed and all(
            end <= written - self._slots for end, written in zip(self._sealed[0], self._written, strict=True)
        ):
            del self._sealed[0]
        return segment, len(self._sealed)

    def state(self) -> State:
        """Gives all that is in no segment."""
        state = {
            "written": self._written,
            "sealed": self._sealed,
            "rows": self._unsealed(),
            "priorities": self._columns["priority"] if self._settings.prioritized else None,
            "under_way": self._under_way,
            "new_priority": self._new_priority,
        }
        return dict(on_host(state))

    def load_segment(self, segment: Tree) -> None:
        """Takes the segments oldest first, and before `load`."""
        for shard in range(len(self._sizes)):
            self._put({name: segment[f"{shard}/{name}"] for name in (_PLACES, *self._columns)})
        self._segments_loaded += 1

    def load(self, state: State) -> bool:
        """It stays empty, and gives False, if it has not been given the segments."""
        if self._segments_loaded < len(sealed := state.get("sealed", [])):
            return False
        self._written, self._sealed, self._totals = list(state["written"]), [list(ends) for ends in sealed], None
        self._under_way, self._new_priority = self._device.restore((state["under_way"], state["new_priority"]))
        for shard, part in enumerate(state["rows"]):
            self._put({_PLACES: self._first_rows[shard] + np.arange(len(part["reward"]))} | part)
        if (priorities := state.get("priorities")) is not None:
            self._columns["priority"].copy_(self._device.restore(priorities))
        return True

    def _put(self, part: Tree) -> None:
        places = self._device.restore(part[_PLACES])
        for name, column in self._columns.items():
            column.index_copy_(0, places, self._device.restore(part[name]))

    def _unsealed_from(self) -> list[int]:
        """Gives each shard's position. The last sealed step is among them, since its `later` has changed since."""
        ends = self._sealed[-1] if self._sealed else [0] * len(self._sizes)
        return [max(0, end - 1, written - self._slots) for end, written in zip(ends, self._written, strict=True)]

    def _unsealed(self) -> list[Tree]:
        """The rows come to the host a column at a time, so that the device needs no room for a copy of them all."""
        parts = []
        for shard, start in enumerate(self._unsealed_from()):
            places = self._rows(shard, start, self._written[shard] - start).flatten()
            part = {name: on_host(own.index_select(0, places)) for name, own in self._columns.items()}
            parts.append(part | {_PLACES: on_host(places)})
        return parts

    def _rows(self, shard: int, position: int, count: int) -> Tensor:
        """[count, B]: those of a shard's envs, from a position in their history."""
        size, place = self._sizes[shard], self._device.place
        slots = torch.arange(position, position + count, device=place) % self._slots
        return slots[:, None] * size + torch.arange(
            self._first_rows[shard], self._first_rows[shard] + size, device=place
        )
