"""Reward normalisation: dividing by the deviation of each env's discounted running return."""

from collections.abc import Sequence

import numpy as np

from trouper.arrays import Array, State
from trouper.experience import Fragment


class RunningReturns:
    """Follows each env's discounted return across fragments, from the start of its episode."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._by_shard: dict[str, Array] = {}

    def advance(self, fragments: Sequence[Fragment]) -> Array:
        """The running return after each step of these fragments, side by side: [T, B]."""
        samples = []
        for fragment in fragments:
            running = self._by_shard.get(str(fragment.shard), np.zeros(fragment.rewards.shape[1]))
            returns = np.empty(fragment.rewards.shape)
            for t, goes_on in enumerate(~(fragment.terminated | fragment.truncated)):
                returns[t] = self._gamma * running + fragment.rewards[t]
                running = returns[t] * goes_on
            self._by_shard[str(fragment.shard)] = running
            samples.append(returns)
        return np.concatenate(samples, 1)

    def state(self) -> State:
        return dict(self._by_shard)

    def load(self, state: State) -> None:
        self._by_shard = {shard: np.array(running) for shard, running in state.items()}
