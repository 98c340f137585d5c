"""Small real envs that only a policy with some feature can solve, or that take any spaces."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv


def vector(num_envs, mode, env, **kwargs):
    return SyncVectorEnv([lambda: globals()[env](**kwargs)] * num_envs, autoreset_mode=AutoresetMode[mode])


class Cue(gym.Env):
    """Shows a cue at step 0, and pays for naming it at step 5."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        over = self.time == 6
        return np.float32([0, self.time == 5]), float(over and action == self.cue), over, False, {}


class Privileged(gym.Env):
    """One step, whose reward is mostly a secret and partly for matching a sign."""

    observation_space = spaces.Dict(sign=spaces.Box(-1, 1, (1,)), state=spaces.Dict(secret=spaces.Box(-5, 5, (1,))))

    def __init__(self, box=False):
        self.action_space = spaces.Box(-1, 1, ()) if box else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        sign, secret = self.np_random.uniform(-1, 1, (2, 1)).astype("f")
        self.now = {"sign": sign, "state": {"secret": 5 * secret}}
        return self.now, {}

    def step(self, action):
        return self.now, self.now["state"]["secret"][0] + ((action > 0) == (self.now["sign"][0] > 0)), True, False, {}


class Spot(gym.Env):
    """One step: says whether a spot is in the top or the bottom half of a picture."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    action_space = spaces.Discrete(2)

    def __init__(self, shape=(12, 12, 3), row_axis=0, dtype="uint8", high=255, wall=0):
        self.wall = wall  # if any, the spot is one shade brighter
        self.observation_space, self.row_axis = spaces.Box(0, high, shape, np.dtype(dtype)), row_axis

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        space, self.bottom = self.observation_space, self.np_random.integers(2)
        self.picture, rows = np.full(space.shape, self.wall, space.dtype), space.shape[self.row_axis]
        np.moveaxis(self.picture, self.row_axis, 0)[self.bottom * (rows - 2) :][:2] = (
            self.wall + 1 if self.wall else space.high.max()
        )
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.bottom), True, False, {}


class Spaced(gym.Env):
    """Observes samples of one space, and fails on an action outside another. Tests put those in `GIVEN`."""

    GIVEN = ()

    def __init__(self):
        self.observation_space, self.action_space = self.GIVEN

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        terminated, truncated = self.np_random.random(2) < 0.15
        return self.observation_space.sample(), self.np_random.random(), terminated, truncated, {}


class Console(gym.Env):
    """Mixed actions under a mask, which comes in one of several forms. It pays for high values."""

    def __init__(self, form="flat", where="info", picture=False):
        self.action_space = spaces.Dict(
            aim=spaces.Box(np.float32([0, -5]), np.float32([1, 20])),
            gears=spaces.MultiDiscrete([2, 4], start=[-1, 3]),
            rest=spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(3, start=5)]),
        )
        parts = {"level": spaces.Box(-1, 1, (2,), np.float64), "cell": spaces.Discrete(3)}
        parts |= {"view": spaces.Box(0, 255, (16, 14, 3), np.uint8)} if picture else {}
        parts |= {"action_mask": spaces.MultiBinary(13)} if where == "obs" else {}
        self.observation_space, self.form, self.where = spaces.Dict(parts), form, where

    def observe(self):
        self.legal = [np.eye(n, dtype=np.int8)[self.np_random.integers(n, size=2)].max(0) for n in (2, 4, 2, 2, 3)]
        first, second, *bits, last = self.legal
        mask = {
            "flat": np.concatenate(self.legal),
            "list": np.concatenate(self.legal).tolist(),
            "nested": {"rest": (np.array(bits), last), "gears": (first, second)},
        }[self.form]
        observation = self.observation_space.sample()
        return (
            (observation | {"action_mask": mask}, {}) if self.where == "obs" else (observation, {"action_mask": mask})
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.left = self.np_random.integers(2, 9)
        return self.observe()

    def step(self, action):
        assert action in self.action_space, action
        chosen = [*(action["gears"] - [-1, 3]), *action["rest"][0], action["rest"][1] - 5]
        assert all(legal[option] for legal, option in zip(self.legal, chosen, strict=True)), action
        self.left -= 1
        observation, info = self.observe()
        return observation, sum(chosen) + action["aim"][1] / 10, False, self.left == 0, info


class LegalOnly(gym.Wrapper):
    def reset(self, **options):
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action):
        assert self.info["action_mask"][action]
        *result, self.info = self.env.step(action)
        return *result, self.info
