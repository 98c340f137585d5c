"""Envs that are learned at once, in ways that could be taken for a fault."""

import gymnasium as gym


class Corridor(gym.Env):
    """Every episode ends at the goal, with a return of 1."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return 0, {}

    def step(self, action):
        self.cell = max(0, self.cell + 2 * int(action) - 1)
        return self.cell, float(self.cell == 3), self.cell == 3, False, {}


class Cues(gym.Env):
    """It pays for repeating a random cue, so no state is worth more than another."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, length, noise=0):
        self.length, self.noise = length, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.cue = 0, int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        reward = float(action == self.cue) + self.noise * self.np_random.normal()
        self.steps, self.cue = self.steps + 1, int(self.np_random.integers(2))
        return self.cue, reward, False, self.steps == self.length, {}
