"""Small envs for the recipes that show memory, teachers and hindsight."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from trouper.arrays import Array

_VELOCITIES = {"CartPole-v1": [1, 3], "Pendulum-v1": [2]}  # their places in the observation


def split_velocity(task: str) -> gymnasium.Env[Any, Any]:
    """Gives CartPole-v1 or Pendulum-v1 with a Dict observation, of a `position` and a `velocity`."""
    if task not in _VELOCITIES:
        raise ValueError(f"task must be one of {', '.join(_VELOCITIES)}")
    env = gymnasium.make(task, disable_env_checker=True)
    whole = env.observation_space
    assert isinstance(whole, spaces.Box)
    velocity = np.array(_VELOCITIES[task])
    places = {"position": np.delete(np.arange(whole.shape[0]), velocity), "velocity": velocity}
    space = spaces.Dict({key: spaces.Box(whole.low[own], whole.high[own]) for key, own in places.items()})
    return gymnasium.wrappers.TransformObservation(env, lambda obs: {k: obs[own] for k, own in places.items()}, space)


def without_velocity(task: str) -> gymnasium.Env[Any, Any]:
    """Gives the same with only its `position`, so that a policy must remember."""
    return gymnasium.wrappers.FilterObservation(split_velocity(task), ["position"])


class BitFlip(gymnasium.Env[Any, Any]):
    """Each step flips a bit, and costs 1 unless all then match the goal (Andrychowicz et al., 2017, section 3.1)."""

    def __init__(self, bits: int = 20) -> None:
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(bits), desired_goal=spaces.MultiBinary(bits)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Array], dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[dict[str, Array], float, bool, bool, dict[str, Any]]:
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self._observation(), reward, reward == 0, self.steps == self.bits, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        rewards: Array = np.all(achieved_goal == desired_goal, axis=-1) - np.float32(1)
        return rewards

    def _observation(self) -> dict[str, Array]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}
