"""Keeping an on-policy algorithm's rollouts for later rounds."""

from collections.abc import Iterator
from operator import itemgetter

import torch
from torch import Tensor

from trouper.accel.python_state import Unwatched
from trouper.arrays import State, mapped
from trouper.batches.rollout import Minibatch, Rollout
from trouper.batches.trajectories import Trajectories
from trouper.devices.context import current
from trouper.experience import share_out
from trouper.networks.model import Model

_BY_STEP = ("observations", "actions", "log_probs", "terminated", "truncated", "valid")


class RolloutBuffer(Unwatched):
    """Holds rollouts, each with columns of your own, and is saved with an algorithm that holds it.

    Observations stay raw, and are normalised with the model's statistics as they are when they are drawn. Each of
    several learners keeps all of their steps, since a checkpoint has the state of only one.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._kept: list[State] = []

    def __len__(self) -> int:
        return len(self._kept)

    def add(self, rollout: Rollout, **columns: Tensor) -> None:
        """`columns` are tensors [T, B, ...], as `Rollout.minibatches` takes them."""
        steps = {name: getattr(rollout, name) for name in _BY_STEP}
        kept = {"steps": steps, "memory": rollout.memory[None], "columns": columns}
        self._kept.append(mapped(lambda own: _of_all_learners(own.detach(), rollout), kept))

    def minibatches(self, count: int) -> Iterator[Minibatch]:
        """Gives one epoch: the rollouts in a random order, each shuffled into `count` minibatches."""
        team = current().team
        for index in torch.randperm(len(self._kept)).tolist():
            all_envs = self._kept[index]["memory"].shape[1]
            envs = share_out(all_envs, team.size, count if self._model.memory else 1)[team.rank]
            kept = mapped(itemgetter((slice(None), slice(envs.start, envs.stop))), self._kept[index])
            # Minibatches hold no rewards and no final observations.
            nothing = torch.zeros_like(kept["steps"]["log_probs"])
            steps = Trajectories(
                **kept["steps"],
                rewards=nothing,
                running_returns=nothing,
                memory=kept["memory"][0],
                final_at=nothing.new_zeros(0, 2, dtype=torch.int64),
                final_observations={},
            )
            yield from Rollout.from_steps(steps, self._model, envs, all_envs).minibatches(count, **kept["columns"])

    def clear(self) -> None:
        self._kept = []

    def state_dict(self) -> State:
        return {"kept": self._kept}

    def load_state_dict(self, state: State) -> None:
        self._kept = current().device.restore(state["kept"])


def _of_all_learners(own: Tensor, rollout: Rollout) -> Tensor:
    """Joins every learner's [T, B, ...] along the envs."""
    if (team := current().team).size == 1:
        return own
    whole = own.new_zeros(len(own), rollout.all_envs, *own.shape[2:])
    whole[:, rollout.envs.start : rollout.envs.stop] = own
    if not whole.numel():  # as the hidden states of a feed-forward policy are
        return whole
    return team.sum(whole.view(torch.uint8)).view(own.dtype)  # Each byte is 0 in all but one learner.
