"""Fragments as tensors on the learner's device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trouper.devices.base import Device
from trouper.devices.tensors import nth_true
from trouper.experience import Fragment

_FINALS_GROWTH, _LEAST_FINALS_ON_A_GPU = 4, 16
_BY_STEP = ("actions", "log_probs", "rewards", "terminated", "truncated", "valid", "running_returns")


@dataclass(eq=False)
class Trajectories:
    """T steps of B envs. Fields are as in `Fragment`. Where shapes must be fixed, endings at step T are padding."""

    observations: dict[str, Tensor]  # [T + 1, B, ...]
    actions: Tensor  # [T, B, ...]
    log_probs: Tensor  # [T, B], like the five below
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    running_returns: Tensor
    memory: Tensor  # [B, width]
    final_at: Tensor  # [F, 2]: the step and the env of each episode's end
    final_observations: dict[str, Tensor]  # [F, ...]

    @staticmethod
    def of(fragment: Fragment, device: Device, leaves: Collection[str] | None = None) -> "Trajectories":
        """Uploads all of the observation, or only some `leaves`. Pass it through `join` before any arithmetic."""
        names = [name for name in fragment.observations if leaves is None or name in leaves]
        ended: Any = fragment.terminated | fragment.truncated
        if isinstance(ended, Tensor):
            count = len(next(iter(fragment.final_observations.values())))
            final_at: Any = nth_true(ended, torch.arange(count, device=ended.device))
        else:
            final_at = np.argwhere(ended)
        arrays = {field.name: getattr(fragment, field.name, None) for field in fields(Trajectories)} | {
            "observations": {name: fragment.observations[name] for name in names},
            "final_at": final_at,
            "final_observations": {name: fragment.final_observations[name] for name in names},
        }
        return Trajectories(**device.upload(arrays))

    @staticmethod
    def join(parts: Sequence["Trajectories"]) -> "Trajectories":
        """Puts their envs side by side. The result is always a copy, in torch's own memory."""
        places, first_env = [], 0
        for part in parts:
            places.append(torch.stack([part.final_at[:, 0], part.final_at[:, 1] + first_env], 1))
            first_env += len(part.memory)
        names = parts[0].observations
        joined = Trajectories(
            observations={name: torch.cat([part.observations[name] for part in parts], 1) for name in names},
            **{name: torch.cat([getattr(part, name) for part in parts], 1) for name in _BY_STEP},
            memory=torch.cat([part.memory for part in parts]),
            final_at=torch.cat(places),
            final_observations={name: torch.cat([part.final_observations[name] for part in parts]) for name in names},
        )
        return joined if joined.valid.is_cpu else joined.padded(_LEAST_FINALS_ON_A_GPU)

    def some_envs(self, start: int, stop: int, stride: int = 1) -> Self:
        """Gives the trajectories of the envs in a slice."""
        if (start, stop, stride) == (0, len(self.memory), 1):
            return self
        steps, envs = self.final_at.unbind(1)
        inside = (envs >= start) & (envs < stop) & ((envs - start) % stride == 0)
        final_at = torch.stack([steps.masked_fill(~inside, len(self.valid)), (envs - start) // stride * inside], 1)
        kept = inside if inside.is_cpu else slice(None)  # On a GPU, the others become padding.
        return replace(
            self,
            observations={name: values[:, start:stop:stride] for name, values in self.observations.items()},
            **{name: getattr(self, name)[:, start:stop:stride] for name in _BY_STEP},
            memory=self.memory[start:stop:stride],
            final_at=final_at[kept],
            final_observations={name: values[kept] for name, values in self.final_observations.items()},
        )

    def padded(self, least: int) -> Self:
        """Pads the endings to one of a few counts, since each needs a recording. Only this round decides which."""
        size = least
        while size < len(self.final_at):
            size = max(1, size) * _FINALS_GROWTH
        if (more := min(size, self.valid.numel()) - len(self.final_at)) <= 0:
            return self
        padding = nn.functional.pad(self.final_at.new_full((more, 1), len(self.valid)), (0, 1))
        # A real observation: on zeros, a user's encoder may give NaN, which even a gradient of 0 would spread.
        spare = {name: values[0, :1].expand(more, *values.shape[2:]) for name, values in self.observations.items()}
        finals = {name: torch.cat([values, spare[name]]) for name, values in self.final_observations.items()}
        return replace(self, final_at=torch.cat([self.final_at, padding]), final_observations=finals)

    @property
    def next_observations(self) -> dict[str, Tensor]:
        """What each step led to, as [T, B, ...]. At an episode's end, that is its final observation."""
        return {name: self.following(own, self.final_observations[name]) for name, own in self.observations.items()}

    def all_observations(self) -> dict[str, Tensor]:
        """Gives [(T + 1) * B + F, ...], with the final ones last. The first T * B rows are the steps', flattened."""
        flat = {name: values.flatten(0, 1) for name, values in self.observations.items()}
        if not len(self.final_at):
            return flat
        return {name: torch.cat([values, self.final_observations[name]]) for name, values in flat.items()}

    def following(self, ordinary: Tensor, finals: Tensor) -> Tensor:
        """Gives what each step led to, [T, B, ...], from something [T + 1, B, ...] and its counterparts at endings."""
        if not len(self.final_at):
            return ordinary[1:]
        places = self.final_at[:, 0] * len(self.memory) + self.final_at[:, 1]
        return ordinary.roll(-1, 0).flatten(0, 1).index_copy(0, places, finals).view(ordinary.shape)[:-1]
