"""A point that is paid only for reaching its goal. From far away, random actions never get there."""

from typing import Any

import gymnasium
import numpy as np

SPEED, RADIUS, TIME_LIMIT = 0.03, 0.05, 60


class Reach(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-4, 4, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, distance: float = 1.0) -> None:
        self.distance = distance

    def set_level(self, distance: float) -> None:
        self.distance = distance

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.offset, self.steps = self.distance * np.array([np.cos(angle), np.sin(angle)]), 0
        return self.offset.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.offset, self.steps = self.offset - SPEED * action, self.steps + 1
        arrived = bool(np.hypot(*self.offset) < RADIUS)
        return self.offset.astype(np.float32), float(arrived), arrived, self.steps == TIME_LIMIT, {}
