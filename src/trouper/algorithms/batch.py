"""Fragments as tensors on the learner's device."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trouper.arrays import mapped
from trouper.devices.base import Device
from trouper.experience import Fragment
from trouper.networks.memory import Lockstep, Sequences, Unrolling

_LEAST_CUTS, _CUT_GROWTH = 16, 4


class Batch(NamedTuple):
    """Fragments side by side. Fields are as in `Fragment`, except that only cuts keep a final observation.

    A cut is an episode that was truncated and not terminated: the one kind of ending that bootstraps. On a GPU,
    where shapes must not follow the data, further cuts at step T are padding.
    """

    observations: dict[str, Tensor]  # [T + 1, B, ...]
    actions: Tensor  # [T, B, ...]
    log_probs: Tensor  # [T, B], like the four below
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    running_returns: Tensor
    memory: Tensor  # [B, width]
    cut_at: Tensor  # [C, 2]: step and env
    cut_observations: dict[str, Tensor]  # [C, ...]

    @staticmethod
    def of(fragment: Fragment, device: Device, leaves: Collection[str] | None = None) -> "Batch":
        """With all of the observation, or only some `leaves`. Pass it through `join` before any arithmetic."""
        names = [name for name in fragment.observations if leaves is None or name in leaves]
        ended = fragment.terminated | fragment.truncated
        cuts, find = ~fragment.terminated[ended], torch.argwhere if isinstance(ended, Tensor) else np.argwhere
        fields: dict[str, Any] = {
            "observations": {name: fragment.observations[name] for name in names},
            "cut_at": find(ended)[cuts],
            "cut_observations": {name: fragment.final_observations[name][cuts] for name in names},
        }
        return Batch(**device.upload({name: getattr(fragment, name, None) for name in Batch._fields} | fields))

    @staticmethod
    def join(parts: Sequence["Batch"]) -> "Batch":
        """Always a copy, in torch's own memory."""
        places, first_env = [], 0
        for part in parts:
            places.append(torch.stack([part.cut_at[:, 0], part.cut_at[:, 1] + first_env], 1))
            first_env += len(part.memory)
        names = parts[0].observations
        joined = Batch(
            observations={name: torch.cat([part.observations[name] for part in parts], 1) for name in names},
            **{name: torch.cat([getattr(part, name) for part in parts], 1) for name in _BY_STEP},
            memory=torch.cat([part.memory for part in parts]),
            cut_at=torch.cat(places),
            cut_observations={name: torch.cat([part.cut_observations[name] for part in parts]) for name in names},
        )
        return joined if joined.valid.is_cpu else joined._padded()

    def envs(self, start: int, stop: int, stride: int = 1) -> "Batch":
        """The trajectories of some envs, as in a slice."""
        if (start, stop, stride) == (0, len(self.memory), 1):
            return self
        steps, envs = self.cut_at.unbind(1)
        inside = (envs >= start) & (envs < stop) & ((envs - start) % stride == 0)
        places = torch.stack([steps.masked_fill(~inside, len(self.valid)), (envs - start) // stride * inside], 1)
        cuts = places, self.cut_observations
        cut_at, cut_observations = mapped(lambda values: values[inside], cuts) if inside.is_cpu else cuts
        return Batch(
            observations={name: values[:, start:stop:stride] for name, values in self.observations.items()},
            **{name: getattr(self, name)[:, start:stop:stride] for name in _BY_STEP},
            memory=self.memory[start:stop:stride],
            cut_at=cut_at,
            cut_observations=cut_observations,
        )

    def all_observations(self) -> dict[str, Tensor]:
        """[(T + 1) * B + C, ...], with the cuts' last. The first T * B rows match anything flattened from [T, B]."""
        flat = {name: values.flatten(0, 1) for name, values in self.observations.items()}
        return {n: torch.cat([v, self.cut_observations[n]]) for n, v in flat.items()} if len(self.cut_at) else flat

    def following(self, ordinary: Tensor, at_cuts: Tensor) -> Tensor:
        """What each step led to, [T, B, ...], from something [T + 1, B, ...] and its counterparts at the cuts."""
        if not len(self.cut_at):
            return ordinary[1:]
        places = self.cut_at[:, 0] * len(self.memory) + self.cut_at[:, 1]
        return ordinary.roll(-1, 0).flatten(0, 1).index_copy(0, places, at_cuts).view(ordinary.shape)[:-1]

    def sequences(self, envs: Tensor | None = None) -> Unrolling | None:
        """For a policy with a memory: those of `all_observations`, or else of these envs' T steps."""
        if not self.memory.shape[1]:
            return None
        cleared = self.terminated | self.truncated | ~self.valid
        fresh, memory, cut_at = torch.cat([torch.zeros_like(cleared[:1]), cleared]), self.memory, self.cut_at
        if envs is not None:
            fresh, memory, cut_at = fresh[:-1].index_select(1, envs), memory.index_select(0, envs), cut_at[:0]
        return Sequences(fresh.numpy(), memory, cut_at.numpy()) if fresh.is_cpu else Lockstep(fresh, memory, cut_at)

    def _padded(self) -> "Batch":
        """To one of a few sizes, each of which gets a graph. The size follows from this round alone, so it repeats."""
        size = _LEAST_CUTS
        while size < len(self.cut_at):
            size *= _CUT_GROWTH
        more = min(size, self.valid.numel()) - len(self.cut_at)
        padding = nn.functional.pad(self.cut_at.new_full((more, 1), len(self.valid)), (0, 1))
        # A real observation: on zeros, a user's encoder may give NaN, which even a gradient of 0 would spread.
        spare = {name: values[0, :1].expand(more, *values.shape[2:]) for name, values in self.observations.items()}
        blanks = {name: torch.cat([values, spare[name]]) for name, values in self.cut_observations.items()}
        return self._replace(cut_at=torch.cat([self.cut_at, padding]), cut_observations=blanks)


_BY_STEP = ("actions", "log_probs", "rewards", "terminated", "truncated", "valid", "running_returns")
