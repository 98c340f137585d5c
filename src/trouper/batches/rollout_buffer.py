"""Keeping an on-policy algorithm's rollouts for later rounds."""

from collections.abc import Iterator
from dataclasses import fields

import torch
from torch import Tensor

from trouper.accel.python_state import Unwatched
from trouper.arrays import State
from trouper.batches.rollout import Minibatch, Rollout
from trouper.batches.trajectories import Trajectories
from trouper.devices.context import current
from trouper.networks.model import Model


class RolloutBuffer(Unwatched):
    """Holds rollouts, each with columns of your own, and is saved with an algorithm that holds it.

    Observations stay raw, and are normalised with the model's statistics as they are when they are drawn.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._kept: list[State] = []

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, rollout: Rollout, **columns: Tensor) -> None:
        """`columns` are tensors [T, B, ...], as `Rollout.minibatches` takes them."""
        steps = {field.name: getattr(rollout, field.name) for field in fields(Trajectories)}
        steps["rewards"] = rollout.rewards * rollout.reward_divisor
        envs = [rollout.envs.start, rollout.envs.stop, rollout.all_envs]
        self._kept.append({"steps": steps, "envs": envs, "columns": {k: v.detach() for k, v in columns.items()}})

    def minibatches(self, count: int) -> Iterator[Minibatch]:
        """Gives one epoch: the rollouts in a random order, each shuffled into `count` minibatches."""
        for index in torch.randperm(len(self._kept)).tolist():
            kept = self._kept[index]
            first, end, all_envs = kept["envs"]
            rollout = Rollout.from_steps(Trajectories(**kept["steps"]), self._model, range(first, end), all_envs)
            yield from rollout.minibatches(count, **kept["columns"])

    def clear(self) -> None:
        self._kept = []

    def state_dict(self) -> State:
        return {"kept": self._kept}

    def load_state_dict(self, state: State) -> None:
        self._kept = current().device.restore(state["kept"])
