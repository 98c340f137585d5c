"""A round of fragments, as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trouper.arrays import Array
from trouper.experience import Fragment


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
            cut_at=self.cut_at[inside] - torch.tensor([0, start]),
            cut_observations={name: values[inside] for name, values in self.cut_observations.items()},
        )

    def flat_observations(self) -> dict[str, Tensor]:
        """[(T + 1) * B, ...]. The first T * B rows match anything flattened from [T, B]."""
        return {name: values.flatten(0, 1) for name, values in self.observations.items()}

    def shares(self) -> Tensor:
        """[T * B]: each step's part in a mean, 0 for filler. Dropping filler would change shapes every round."""
        valid = self.valid.flatten().float()
        return valid / valid.sum()


def concatenate(arrays: Sequence[Array], axis: int) -> Tensor:
    """Concatenates into torch's own memory: how Ray aligned an array must not reach the arithmetic."""
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    joined = torch.empty(shape, dtype=getattr(torch, arrays[0].dtype.name))
    np.concatenate(arrays, axis, out=joined.numpy())
    return joined
