"""A round of fragments, as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trouper.experience import Fragment
from trouper.networks.memory import Sequences
from trouper.networks.tensors import concatenate


@dataclass(frozen=True)
class Batch:
    """Fragments side by side. Fields are as in `Fragment`, except that only cuts keep a final observation.

    A cut is an episode that was truncated and not terminated: the one kind of ending that bootstraps.
    """

    observations: dict[str, Tensor]  # [T + 1, B, ...]
    actions: Tensor  # [T, B, ...]
    log_probs: Tensor  # [T, B], like the four below
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    memory: Tensor  # [B, width]
    cut_at: Tensor  # [C, 2]: step and env
    cut_observations: dict[str, Tensor]  # [C, ...]

    @staticmethod
    def join(fragments: Sequence[Fragment]) -> "Batch":
        places, cuts, first_env = [], [], 0
        for fragment in fragments:
            ended = fragment.terminated | fragment.truncated
            cuts.append(~fragment.terminated[ended])
            places.append(np.argwhere(ended)[cuts[-1]] + (0, first_env))
            first_env += ended.shape[1]
        names = fragments[0].observations
        return Batch(
            observations={name: concatenate([f.observations[name] for f in fragments], 1) for name in names},
            actions=concatenate([f.actions for f in fragments], 1),
            log_probs=concatenate([f.log_probs for f in fragments], 1),
            rewards=concatenate([f.rewards for f in fragments], 1),
            terminated=concatenate([f.terminated for f in fragments], 1),
            truncated=concatenate([f.truncated for f in fragments], 1),
            valid=concatenate([f.valid for f in fragments], 1),
            memory=concatenate([f.memory for f in fragments], 0),
            cut_at=concatenate(places, 0),
            cut_observations={
                name: concatenate([f.final_observations[name][c] for f, c in zip(fragments, cuts, strict=True)], 0)
                for name in names
            },
        )

    def envs(self, start: int, stop: int) -> "Batch":
        """The trajectories of envs `start` to `stop`."""
        inside = (self.cut_at[:, 1] >= start) & (self.cut_at[:, 1] < stop)
        return Batch(
            observations={name: values[:, start:stop] for name, values in self.observations.items()},
            actions=self.actions[:, start:stop],
            log_probs=self.log_probs[:, start:stop],
            rewards=self.rewards[:, start:stop],
            terminated=self.terminated[:, start:stop],
            truncated=self.truncated[:, start:stop],
            valid=self.valid[:, start:stop],
            memory=self.memory[start:stop],
            cut_at=self.cut_at[inside] - torch.tensor([0, start]),
            cut_observations={name: values[inside] for name, values in self.cut_observations.items()},
        )

    def all_observations(self) -> dict[str, Tensor]:
        """[(T + 1) * B + C, ...], with the cuts' last. The first T * B rows match anything flattened from [T, B]."""
        flat = {name: values.flatten(0, 1) for name, values in self.observations.items()}
        return {n: torch.cat([v, self.cut_observations[n]]) for n, v in flat.items()} if len(self.cut_at) else flat

    def sequences(self, envs: Tensor | None = None) -> Sequences | None:
        """For a policy with a memory: those of `all_observations`, or else of these envs' T steps."""
        if not self.memory.shape[1]:
            return None
        cleared = (self.terminated | self.truncated | ~self.valid).numpy()
        fresh = np.concatenate([np.zeros_like(cleared[:1]), cleared])
        if envs is None:
            return Sequences(fresh, self.memory, self.cut_at.numpy())
        return Sequences(fresh[:-1, envs.numpy()], self.memory[envs], self.cut_at[:0].numpy())

    def shares(self) -> Tensor:
        """[T * B]: each step's part in a mean, 0 for filler. Dropping filler would change shapes every round."""
        valid = self.valid.flatten().float()
        return valid / valid.sum()
