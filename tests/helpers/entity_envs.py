"""Envs whose observations are sets."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ENTITY = spaces.Dict(kind=spaces.Discrete(2, start=3), size=spaces.Box(100, 102, (1,)))


class Largest(gym.Env):
    """One step: says the kind of the largest of one to four entities."""

    action_space = spaces.Discrete(2)

    def __init__(self, form="tuple"):
        self.form = form
        self.observation_space = {
            "tuple": spaces.Sequence(ENTITY),
            "stacked": spaces.Dict(things=spaces.Sequence(ENTITY, stack=True), clock=spaces.Box(0, 1, (1,))),
            "padded": spaces.Box(0, 102, (4, 2)),
        }[form]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(1, 5)
        kinds, sizes = self.np_random.integers(2, size=count), self.np_random.uniform(100, 102, (count, 1)).astype("f")
        self.answer = kinds[sizes.argmax()]
        self.seen = {
            "tuple": tuple({"kind": 3 + kind, "size": size} for kind, size in zip(kinds, sizes, strict=True)),
            "stacked": {"things": {"kind": 3 + kinds, "size": sizes}, "clock": np.zeros(1, "f")},
            "padded": np.pad(np.c_[kinds, sizes], [(0, 4 - count), (0, 0)]).astype("f"),
        }[self.form]
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.answer), True, False, {}


def vector(num_envs, form):
    return gym.vector.SyncVectorEnv([lambda: Largest(form)] * num_envs)
