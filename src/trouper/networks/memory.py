"""An LSTM or a GRU: a step at a time to act, and whole sequences at a time to learn."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trouper.arrays import Array

_LENGTH_RATIO = 3  # at most, between sequences that are padded to one length


class Sequences:
    """Splits rows of trajectories where episodes end, into a few groups of similar lengths.

    Each group is one call of the recurrent kernel, however many episodes there are.

    Args:
        fresh: [T, B], true where a row begins with a blank memory. The rows are these, flattened.
        memory: [B, width], before the first row.
        cut_at: [C, 2] steps and envs. A further row for each follows that step in its episode.
    """

    def __init__(self, fresh: Array, memory: Tensor, cut_at: Array) -> None:
        steps, envs = np.concatenate([np.indices(fresh.shape).reshape(2, -1), cut_at.T], 1)
        is_cut = np.arange(len(steps)) >= fresh.size
        order = np.lexsort((is_cut, steps, envs))
        firsts = np.flatnonzero((((steps == 0) | fresh[steps, envs]) & ~is_cut)[order])
        lengths = np.diff(firsts, append=len(order))
        # The row after the envs' is blank.
        sources = np.where(steps[order[firsts]] == 0, envs[order[firsts]], len(memory))
        memories = nn.functional.pad(memory, (0, 0, 0, 1))

        self.groups: list[tuple[Tensor, Tensor]] = []  # rows [length, sequences], and their first memories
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

    def unroll(self, memory: "Memory", x: Tensor) -> Tensor:
        """The features of every row."""
        outputs = [
            memory.run(x.index_select(0, rows.flatten()).unflatten(0, rows.shape), first).flatten(0, 1)
            for rows, first in self.groups
        ]
        return torch.cat([x, torch.cat(outputs).index_select(0, self.places)], 1)


class Lockstep(NamedTuple):
    """`Sequences` for a GPU: every env a step at a time, so that no shape depends on where episodes end."""

    fresh: Tensor
    memory: Tensor
    cut_at: Tensor

    def unroll(self, memory: "Memory", x: Tensor) -> Tensor:
        state, features, states = self.memory, [], []
        for fresh, rows in zip(self.fresh, x[: self.fresh.numel()].unflatten(0, self.fresh.shape), strict=True):
            found, state = memory.step(rows, state.masked_fill(fresh[:, None], 0))
            features.append(found)
            states.append(state)
        if len(self.cut_at):
            places = self.cut_at[:, 0] * len(state) + self.cut_at[:, 1]
            features.append(memory.step(x[self.fresh.numel() :], torch.cat(states).index_select(0, places))[0])
        return torch.cat(features)


Unrolling = Sequences | Lockstep


class Memory(nn.Module):
    """Its features are its inputs and its outputs side by side, so that reacting needn't go through it.

    An LSTM's memory is its output and then its cell.
    """

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self._lstm = kind == "lstm"
        self.cell: nn.RNNBase = nn.LSTM(inputs, size) if self._lstm else nn.GRU(inputs, size)
        self.width, self.features = size * (2 if self._lstm else 1), inputs + size
        input_weight, own_weight, input_bias, own_bias = self.cell.parameters()
        nn.init.normal_(input_weight, std=inputs**-0.5)
        for gate in own_weight.data.split(size):
            nn.init.orthogonal_(gate)
        nn.init.zeros_(own_bias)
        input_bias.data[size : 2 * size] = 1  # the gate that keeps the old memory, in both kinds

    def step(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Features, and the next memory."""
        input_weight, own_weight, input_bias, own_bias = self.cell.parameters()
        output = memory[:, : self.cell.hidden_size]
        given, own = (
            nn.functional.linear(x, input_weight, input_bias),
            nn.functional.linear(output, own_weight, own_bias),
        )
        if self._lstm:
            write, keep, update, read = (given + own).chunk(4, 1)
            cell = keep.sigmoid() * memory[:, self.cell.hidden_size :] + write.sigmoid() * update.tanh()
            output = read.sigmoid() * cell.tanh()
            memory = torch.cat([output, cell], 1)
        else:
            (read, keep, update), (own_read, own_keep, own_news) = given.chunk(3, 1), own.chunk(3, 1)
            update = (update + (read + own_read).sigmoid() * own_news).tanh()
            memory = output = update + (keep + own_keep).sigmoid() * (output - update)
        return torch.cat([x, output], 1), memory

    def run(self, x: Tensor, memory: Tensor) -> Tensor:
        """The outputs for whole sequences [length, N, inputs], by the recurrent kernel."""
        first = tuple(half.contiguous() for half in memory[None].chunk(2, 2)) if self._lstm else memory[None]
        outputs: Tensor = self.cell(x, first)[0]
        return outputs
