"""Envs with habits that the benchmarks need."""

import time
from typing import Any

import gymnasium
import numpy as np


class Sleeper(gymnasium.Env):
    """Takes `seconds` over each step."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, seconds: float = 0) -> None:
        self._seconds, self._steps = seconds, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._look(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(self._seconds)
        self._steps += 1
        return self._look(), float(action), False, self._steps == 50, {}

    def _look(self) -> Any:
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


class Drifter(Sleeper):
    """Draws from NumPy's global generator."""

    def _look(self) -> Any:
        return np.random.uniform(-1, 1, 2).astype(np.float32)
