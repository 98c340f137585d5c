"""A Gymnasium wrapper of your own."""

from typing import Any

import gymnasium
import numpy as np


class Keep(gymnasium.ObservationWrapper):
    """Shows only some elements of a Box observation."""

    def __init__(self, env: gymnasium.Env, indices: list[int]) -> None:
        super().__init__(env)
        self.indices, box = indices, env.observation_space
        self.observation_space = gymnasium.spaces.Box(box.low[indices], box.high[indices], dtype=box.dtype)

    def observation(self, observation: Any) -> np.ndarray:
        return observation[self.indices]
