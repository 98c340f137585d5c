"""Small real envs whose right answers are known."""

import contextlib
import os
import random
import signal
import time
import traceback

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

ANY = spaces.Box(-np.inf, np.inf, (1,), np.float32)


def is_called_by(function):
    """`deliver_several` collects for training, and so tells that from the steps by which a job is checked."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


class Counter(gym.Env):
    """Observes 0, 1, 2, ... and ends on reaching `length`."""

    observation_space = ANY
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0, ending="truncated", reuse=False, constant=False, box=False):
        if box:
            self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.length, self.reward, self.ending, self.reuse, self.constant = length, reward, ending, reuse, constant
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = 0 if self.constant else self.count
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {"count": 0}

    def step(self, action):
        self.count += 1
        over = self.count == self.length
        info = {"count": self.count, "nested": {"double": 2.0 * self.count}, "label": "text", "sentinel": 1.7e308}
        return (
            self.observe(),
            self.reward,
            over and self.ending != "truncated",
            over and self.ending != "terminated",
            info,
        )


class Wide(Counter):
    """One-step episodes of 4 kB each."""

    observation_space = spaces.Box(-1, 1, (500,), np.float32)

    def __init__(self):
        super().__init__(length=1)
        self.array = np.zeros(500, np.float32)


def vector(num_envs, mode, env="Counter", **kwargs):
    return SyncVectorEnv([lambda: globals()[env](**kwargs)] * num_envs, autoreset_mode=AutoresetMode[mode])


class Undeclared(gym.vector.VectorEnv):
    """A vector of Counters that doesn't say how it resets."""

    def __init__(self, num_envs, mode, hide_finals=False):
        self.inner, self.num_envs, self.hide_finals = vector(num_envs, mode), num_envs, hide_finals
        self.single_observation_space, self.single_action_space = ANY, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, actions):
        *result, infos = self.inner.step(actions)
        return *result, {} if self.hide_finals else infos


class Fading(Counter):
    """Each one that is built pays less than the last."""

    built = 0

    def __init__(self):
        Fading.built += 1
        super().__init__(reward=1 / Fading.built)


def normalised():
    return gym.wrappers.NormalizeObservation(Counter())


class Sign(gym.Env):
    """One step: says whether the observation is above `centre`."""

    action_space = spaces.Discrete(2)

    def __init__(self, centre=1000.0, dtype="float32", scale=1.0):
        self.centre, self.scale = centre, scale
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.dtype(dtype))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-1, 1)
        return np.array([self.centre + self.offset], self.observation_space.dtype), {}

    def step(self, action):
        reward = self.scale * (action == (self.offset > 0))
        return np.array([self.centre], self.observation_space.dtype), reward, True, False, {}


class Wanderer(gym.Env):
    """A noisy walk of uneven length, whose noise comes from the generator that `source` names."""

    observation_space = ANY
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, source="own", hidden=False):
        self.source, self.hidden, self.episodes = source, hidden, 0

    def draw(self):
        if self.source == "torch":
            import torch

            return torch.rand(()).item()
        if self.source == "space":
            return self.action_space.sample().item()
        if self.source == "history":
            return 1 / self.episodes
        return {"own": self.np_random, "numpy": np.random, "python": random}[self.source].random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.left, self.goal = int(self.np_random.integers(5, 30)), self.draw()
        self.position = 0.0 if self.hidden else self.goal
        return np.array([self.position], np.float32), {}

    def step(self, action):
        action *= 0.5  # as careless envs do
        self.left -= 1
        self.position += float(action[0]) + (0 if self.hidden else self.draw() - 0.5)
        reward = 0.0 if self.hidden and self.left else -abs(self.position - self.goal)
        return np.array([self.position], np.float32), reward, False, self.left == 0, {}


class Faulty(Counter):
    """Goes wrong at its `at`th step. If it raised, exited or hung, it stays broken everywhere, unless it heals."""

    def __init__(self, fault, at=40, heals=False):
        super().__init__(length=5)
        self.fault, self.at, self.heals, self.steps = fault, at, heals, 0

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.steps += 1
        due = self.steps == self.at
        if self.fault in ("raise", "exit", "hang"):
            due = (truncated and not self.heals) if os.path.exists("broken") else due
            if due:
                open("broken", "w").close()
        if due:
            match self.fault:
                case "reward":
                    reward = float("nan")
                case "huge":
                    reward = 1e300
                case "observation":
                    observation[0] = np.inf
                case "shape":
                    observation = np.zeros(2, np.float32)
                case "old_gym":
                    return observation, reward, terminated, info
                case "raise":
                    raise ZeroDivisionError("the simulator broke")
                case "exit":
                    os._exit(3)
                case "hang":
                    time.sleep(3600)
                case "SIGINT" | "SIGTERM":
                    if not os.path.exists("signalled"):
                        open("signalled", "w").close()
                        os.kill(os.getpid(), signal.Signals[self.fault])
        return observation, reward, terminated, truncated, info


class Strict(gym.Env):
    """Fails on any action that is outside its space or its mask."""

    def __init__(self, actions="shifted", mask=None, empty_at=None, observations="box"):
        self.action_space = {
            "shifted": spaces.Discrete(3, start=-1),
            "uneven": spaces.Box(np.float32([0, -5]), np.float32([1, 20])),
            "matrix": spaces.Box(-2, 3, (2, 2), np.int32),
            "scalar": spaces.Box(0.1, 0.3, (), np.float64),
            "endless": spaces.Box(np.float32([-1, -np.inf]), np.float32([1, np.inf])),
            "huge": spaces.Box(np.float32([-1, -5]), np.float32([1, np.finfo(np.float32).max])),
            "text": spaces.Text(3),
        }[actions]
        inner = {
            "box": ANY,
            "nested": spaces.Dict(
                cell=spaces.Discrete(4, start=2),
                view=spaces.Box(0, 255, (4, 4, 3), np.uint8),
                parts=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiDiscrete([2, 5]), spaces.Box(0, 9, (2,), int)]),
            ),
        }[observations]
        self.observation_space = spaces.Dict(x=inner, action_mask=spaces.MultiBinary(3)) if mask == "obs" else inner
        self.mask, self.empty_at = mask, empty_at

    def observe(self):
        self.legal = np.ones(3, np.int8)
        if self.mask:
            self.legal = np.eye(3, dtype=np.int8)[self.np_random.integers(3, size=2)].max(0)
            self.legal *= self.count != self.empty_at
        observation = self.observation_space.sample()
        if self.mask == "obs":
            observation["action_mask"] = self.legal
        return observation, {"action_mask": self.legal} if self.mask == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.count = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.mask or self.legal[action + 1], action
        self.count += 1
        observation, info = self.observe()
        return observation, float(np.sum(action)), False, self.count == 4, info


class Noise(Counter):
    """Random pictures."""

    def __init__(self, side, still):
        super().__init__(length=11)
        self.observation_space, self.still = spaces.Box(0, 255, (side, 5, 3), np.uint8), still

    def observe(self):
        return self.np_random.integers(1 if self.still else 256, size=self.observation_space.shape, dtype=np.uint8)


def stacked(form="first", padding="reset", side=6):
    """Gymnasium's stack of four pictures, rearranged in the ways that users do."""
    if form == "sliding":  # full from the start of each short episode
        window = spaces.Box(0, 99, (8,))
        return gym.wrappers.TransformObservation(Counter(length=11), lambda x: x + np.arange(8, dtype="f"), window)
    env = gym.wrappers.FrameStackObservation(Noise(side, form == "still"), 4, padding_type=padding)
    if form == "beside":
        space = spaces.Dict(count=spaces.Discrete(12), view=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda x: {"count": env.unwrapped.count, "view": x}, space)
    forms = {"channels": lambda x: np.concatenate(x, -1), "flat": np.ravel, "newest_first": lambda x: x[::-1]}
    change = forms.get(form, np.array)
    space = spaces.Box(0, 255, change(env.observation_space.low).shape, np.uint8)
    return gym.wrappers.TransformObservation(env, change, space)


class SlowWhereFirst(Counter):
    """Slow in the first process that takes ten steps of it in training."""

    steps = 0

    def step(self, action):
        self.steps += is_called_by("deliver_several")
        if self.steps == 10:
            with contextlib.suppress(FileExistsError):
                os.symlink(str(os.getpid()), "slow")
        slow = self.steps >= 10 and os.readlink("slow") == str(os.getpid())
        time.sleep(0.015 * slow)
        return *super().step(action)[:4], {"slow": slow}


class Fractional(Counter):
    observation_space = spaces.Box(0, 255, (1,), np.uint8)

    def observe(self):
        return np.array([0.7])


gym.register("ToyCounter-v0", entry_point=Counter)


class Held(Wanderer):
    """While a file named `slow` exists, it crawls after a process's first steps, to be caught in mid-job."""

    FILE, steps = "slow", 0

    def step(self, action):
        if os.path.exists(self.FILE) and is_called_by("deliver_several"):
            Held.steps += 1
            if Held.steps > 450:
                time.sleep(0.05)
        return super().step(action)


class Stalls(Wanderer):
    """While a file named `stall` exists, a process's steps take an hour from its `at`th on. It says so in `stalled`."""

    steps = 0

    def __init__(self, at):
        super().__init__()
        self.at = at

    def step(self, action):
        Stalls.steps += 1
        if Stalls.steps >= self.at and os.path.exists("stall"):
            open("stalled", "w").close()
            time.sleep(3600)
        return super().step(action)


class Chatty(Counter):
    """Prints a line as it is built, and `size` bytes at each step, as Python and as native code do."""

    def __init__(self, size):
        super().__init__()
        self.size = size
        print("a line from the env's constructor")

    def step(self, action):
        if self.size:
            os.write(1, (b"chatter " * 12 + b"\n") * (self.size // 97))
            time.sleep(0.002)
        return super().step(action)


class FreezesOnce(Wanderer):
    """The first evaluation that steps it freezes: by a signal, or in native code that keeps the interpreter's lock."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        if not os.path.exists("froze") and is_called_by("evaluate"):
            open("froze", "w").close()
            if self.how == "signal":
                os.kill(os.getpid(), signal.SIGSTOP)
            else:
                sum(range(10**13))
        return super().step(action)


class Guarded(Counter):
    """It must be given a login."""

    def __init__(self, url, token=None):
        super().__init__()
        assert ":open-sesame@" in url


class Blabs(Counter):
    """In training, it raises an error that quotes all that it knows."""

    def __init__(self, login, password):
        super().__init__()
        self.words = f"{login} {password} {os.environ['SECRET_KEY']} {os.environ['DATABASE_URL']}"

    def step(self, action):
        if is_called_by("deliver_several"):
            raise RuntimeError(self.words)
        return super().step(action)
