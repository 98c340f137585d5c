"""Running a recurrent core over trajectories, with truncated backpropagation through time, split at episode ends."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trouper.arrays import Array
from trouper.devices.recording import EagerOnly
from trouper.networks.cores import Core

_LENGTH_RATIO = 3  # at most, between sequences that are padded to one length


class Sequences(EagerOnly):
    """Splits rows of trajectories where episodes end, into a few groups of similar lengths.

    Each group is one call of the recurrent kernel, however many episodes there are.

    Args:
        fresh: [T, B], true where a row begins with a blank hidden state. The rows are these, flattened.
        memory: [B, width], before the first row.
        final_at: [C, 2] steps and envs. A further row for each follows that step in its episode.
    """

    def __init__(self, fresh: Array, memory: Tensor, final_at: Array) -> None:
        steps, envs = np.concatenate([np.indices(fresh.shape).reshape(2, -1), final_at.T], 1)
        is_final = np.arange(len(steps)) >= fresh.size
        order = np.lexsort((is_final, steps, envs))
        firsts = np.flatnonzero((((steps == 0) | fresh[steps, envs]) & ~is_final)[order])
        lengths = np.diff(firsts, append=len(order))
        # The row after the envs' is blank.
        sources = np.where(steps[order[firsts]] == 0, envs[order[firsts]], len(memory))
        memories = nn.functional.pad(memory, (0, 0, 0, 1))

        self.groups: list[tuple[Tensor, Tensor]] = []  # rows [length, sequences], and their first hidden states
        places, taken, left = np.empty(len(order), np.int64), 0, np.ones(len(firsts), bool)
        while left.any():
            chosen = left & (lengths * _LENGTH_RATIO > lengths[left].max())
            offsets = np.arange(lengths[chosen].max())[:, None]
            real = offsets < lengths[chosen]
            rows = order[firsts[chosen] + offsets * real]
            places[rows[real]] = taken + np.flatnonzero(real)
            self.groups.append((torch.from_numpy(rows), memories[torch.from_numpy(sources[chosen])]))
            taken, left = taken + rows.size, left & ~chosen
        self.places = torch.from_numpy(places)  # of each row, among those of all groups

    def unroll(self, core: Core, x: Tensor) -> Tensor:
        """The features of every row."""
        outputs = [
            core.unroll(x.index_select(0, rows.flatten()).unflatten(0, rows.shape), first).flatten(0, 1)
            for rows, first in self.groups
        ]
        return torch.cat([x, torch.cat(outputs).index_select(0, self.places)], 1)


class Lockstep(NamedTuple):
    """`Sequences` for a GPU: every env a step at a time, so that no shape depends on where episodes end."""

    fresh: Tensor
    memory: Tensor
    final_at: Tensor

    def unroll(self, core: Core, x: Tensor) -> Tensor:
        state, features, states = self.memory, [], []
        for fresh, rows in zip(self.fresh, x[: self.fresh.numel()].unflatten(0, self.fresh.shape), strict=True):
            found, state = core.step(rows, state.masked_fill(fresh[:, None], 0))
            features.append(found)
            states.append(state)
        if len(self.final_at):
            places = self.final_at[:, 0] * len(state) + self.final_at[:, 1]
            features.append(core.step(x[self.fresh.numel() :], torch.cat(states).index_select(0, places))[0])
        return torch.cat(features)


Unrolling = Sequences | Lockstep


class Windows(NamedTuple):
    """Runs of W rows from a replay buffer, each with the hidden state that an actor had before it, as in R2D2.

    That state is from older weights. So the first `burn_in` rows only bring it up to date, and get no gradient.
    """

    parts: dict[str, Tensor]  # [S * W, ...], as those of `Inputs` are
    memory: Tensor  # [S, width], with no columns if no actor played these steps
    fresh: Tensor  # [S, W]: true where a row begins an episode
    picks: Tensor  # [S, L]: the rows whose features are wanted, within each window
    burn_in: int
    reach: int  # the number of rows that those lie within
    acting: Tensor | None = None  # [S, W], for an agent of a team. Its hidden state waits in the other rows.

    def unroll(self, core: Core, encode: Callable[[dict[str, Tensor]], Tensor], from_blank: bool) -> Tensor:
        """Gives the features of the picked rows, as [S * L, features]."""
        count, is_stored = len(self.fresh), self.memory.shape[1] and not from_blank
        state = self.memory if is_stored else self.memory.new_zeros(count, core.width)
        with torch.no_grad():
            _, state = self._run(core, encode, state, range(self.burn_in))
        features, _ = self._run(core, encode, state, range(self.burn_in, self.reach))
        if not state.is_cpu:  # Rows may be picked twice, and a GPU would add up their gradients in any order.
            is_picked = self.picks[:, :, None] == torch.arange(self.burn_in, self.reach, device=state.device)
            return (is_picked.float() @ torch.stack(features, 1)).flatten(0, 1)
        places = (self.picks - self.burn_in) * count + torch.arange(count, device=state.device)[:, None]
        return torch.cat(features).index_select(0, places.flatten())

    def _run(
        self, core: Core, encode: Callable[[dict[str, Tensor]], Tensor], state: Tensor, rows: range
    ) -> tuple[list[Tensor], Tensor]:
        if not rows:
            return [], state
        part, features = slice(rows.start, rows.stop), []
        by_window = {key: values.unflatten(0, self.fresh.shape)[:, part] for key, values in self.parts.items()}
        x = encode({key: values.transpose(0, 1).flatten(0, 1) for key, values in by_window.items()})
        for index, row in zip(rows, x.unflatten(0, (len(rows), -1)).unbind(), strict=True):
            state = state.masked_fill(self.fresh[:, index, None], 0)
            found, stepped = core.step(row, state)
            state = stepped if self.acting is None else torch.where(self.acting[:, index, None], stepped, state)
            features.append(found)
        return features, state
