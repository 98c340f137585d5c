"""A replay buffer for a training loop of your own."""

from dataclasses import replace

from torch import Tensor

from trouper.arrays import State
from trouper.batches.rollout import Rollout
from trouper.batches.transitions import Transitions, transitions
from trouper.devices.context import current
from trouper.networks.model import Model
from trouper.replay.device_replay import DeviceReplay
from trouper.replay.settings import ReplaySettings


class ReplayBuffer:
    """Stores the steps of rollouts on the model's device, and samples n-step transitions from them.

    It keeps observations and rewards raw, and normalises them with the model's statistics as they are sampled.

    Args:
        model: The collector's.
        capacity: The number of steps. The oldest give way.
        alpha: Above 0, the exponent of the priorities that `update_priorities` sets.
    """

    def __init__(self, model: Model, capacity: int, gamma: float = 0.99, n_step: int = 1, alpha: float = 0.0) -> None:
        self._model, self._gamma = model, gamma
        self._settings = ReplaySettings(capacity=capacity, n_step=n_step, alpha=alpha, prioritized=True)
        self._store: DeviceReplay | None = None
        self._envs = 0
        self._sampled: Tensor | None = None  # the rows of the last minibatch

    def __len__(self) -> int:
        return int(self._store.size()) if self._store else 0

    def add(self, rollout: Rollout) -> None:
        """Stores a rollout's valid steps. Every rollout must have the same envs, and should follow the last."""
        (length, envs), capacity = rollout.valid.shape, self._settings.capacity
        if envs * (length + 1) > capacity or self._envs not in (0, envs):
            raise ValueError(
                f"a buffer of {capacity:,} steps can't take this rollout of {length} x {envs}; it needs room for more "
                "than one, and always the same number of envs"
            )
        self._opened(envs).add(0, replace(rollout, rewards=rollout.rewards * rollout.reward_divisor))

    def sample(self, size: int, beta: float = 0.4) -> Transitions:
        """Draws a minibatch with torch's global generator. `beta` is the exponent of its importance weights."""
        if not self._store:
            raise ValueError("the replay buffer is empty; add a rollout first")
        self._sampled = self._store.draw(size)
        return transitions(self._store.samples(self._sampled), self._model, size, range(size), beta)

    def update_priorities(self, errors: Tensor) -> None:
        """Takes the absolute TD error of each transition of the last minibatch."""
        if not self._store or self._sampled is None:
            raise ValueError("there are no priorities to update; sample a minibatch first")
        self._store.prioritise(self._sampled, errors.detach().float().abs())

    def state_dict(self) -> State:
        return {"envs": self._envs, "rows": self._store.state() if self._store else None}

    def load_state_dict(self, state: State) -> None:
        self._store, self._envs = None, 0
        if state["rows"]:
            self._opened(state["envs"]).load(state["rows"])

    def _opened(self, envs: int) -> DeviceReplay:
        if not self._store:
            self._envs = envs
            self._store = DeviceReplay(self._model.spaces, self._settings, [envs], self._gamma, current().device)
        return self._store
