"""Returns and lengths of episodes, which run across fragments."""

import numpy as np

from trouper.arrays import Array, State
from trouper.experience import Episodes


class RunningReturns:
    """Discounted since each episode began. With no `gamma`, none are wanted."""

    def __init__(self, envs: int, gamma: float | None, carried: Array | None = None) -> None:
        self._gamma, self.open = gamma, np.zeros(envs) if carried is None else carried  # replaced, never changed

    def add(self, rewards: Array, ended: Array) -> Array:
        if self._gamma is None:
            return np.empty((0, len(self.open)))
        returns = np.empty(rewards.shape)
        for t, goes_on in enumerate(~ended):
            returns[t] = self.open + rewards[t]
            self.open = self._gamma * returns[t] * goes_on
        return returns


class EpisodeCounter:
    def __init__(self, envs: int) -> None:
        self._open = np.zeros((envs, 2))  # each env's return and length so far; replaced, never changed

    def add(self, rewards: Array, valid: Array, ended: Array) -> Episodes:
        """Takes a fragment's [T, B] arrays, and gives the episodes that ended in it, env by env."""
        steps, envs = rewards.shape
        # Each env's row holds what it carried in, its steps, and a zero that opens what it carries out.
        terms = np.zeros((envs, steps + 2, 2))
        terms[:, 0], terms[:, 1:-1, 0], terms[:, 1:-1, 1] = self._open, rewards.T, valid.T
        opens = np.zeros((envs, steps + 2), bool)
        opens[:, 0], opens[:, 2:] = True, ended.T
        starts = np.flatnonzero(opens)
        sums = np.add.reduceat(terms.reshape(-1, 2), starts)
        next_start = np.append(starts[1:], 0) % (steps + 2)
        finished = next_start > 0
        self._open = sums[~finished]
        return Episodes(next_start[finished] - 2, sums[finished, 0], sums[finished, 1].astype(np.int64))

    def state(self) -> State:
        return {"open": self._open}

    def load(self, state: State, restarted: Array) -> None:
        self._open = np.where(restarted[:, None], 0.0, state["open"])
