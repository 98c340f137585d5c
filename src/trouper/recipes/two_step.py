"""The two-step game of the QMIX paper (Rashid et al., 2018, section 5)."""

from typing import Any

from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

_PAYOFFS = {1: ((7, 7), (7, 7)), 2: ((0, 1), (1, 8))}  # by state, and then by the two agents' actions


class TwoStep(ParallelEnv):  # type: ignore[misc]
    """The first agent picks one of two matrix games, and then both play it. The best return, 8, is no sum of parts."""

    def __init__(self) -> None:
        self.possible_agents, self.state_space = ["agent_0", "agent_1"], Discrete(3)

    def observation_space(self, agent: str) -> Any:
        return Discrete(3)

    def action_space(self, agent: str) -> Any:
        return Discrete(2)

    def state(self) -> int:
        return self._state

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], ...]:
        self.agents, self._state = list(self.possible_agents), 0
        return self._for_both(self._state, {})

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        first, second = (int(actions[agent]) for agent in self.possible_agents)
        if self._state == 0:
            self._state = 1 + first
            return self._for_both(self._state, 0.0, False, False, {})
        self.agents = []
        return self._for_both(self._state, float(_PAYOFFS[self._state][first][second]), True, False, {})

    def _for_both(self, *values: Any) -> tuple[dict[str, Any], ...]:
        return tuple(dict.fromkeys(self.possible_agents, value) for value in values)
