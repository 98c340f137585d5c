"""Envs of the kinds that users write: with state between episodes, simulators, masks and odd rewards."""

import dataclasses
import itertools
import os
import signal
import socket
from collections import Counter, deque
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec


class Guess(gym.Env):
    """Each of its five steps pays 1 for naming the sign of one feature."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)
    feature = 0

    def __init__(self, length=5):
        self.length = length

    def look(self):
        self.seen = self.np_random.normal(size=2).astype(np.float32)
        return self.seen

    def pay(self, action):
        return float((self.seen[self.feature] > 0) == action)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward, self.time = self.pay(action), self.time + 1
        return self.look(), reward, False, self.time == self.length, {}


@dataclasses.dataclass
class Level:
    feature: int
    recent: deque


class Curriculum(Guess):
    """The task changes with every seventh success, and a private generator adds to the rewards."""

    def __init__(self):
        super().__init__()
        self.levels, self.wins, self.noise = [Level(0, deque(maxlen=3))], Counter(), np.random.default_rng(5)

    def pay(self, action):
        self.levels[-1].recent.append(won := super().pay(action))
        self.wins[self.feature] += int(won)
        if won and self.wins.total() % 7 == 0:
            self.levels.append(Level(1 - self.feature, deque(maxlen=3)))
            self.feature = self.levels[-1].feature
        return won + 0.1 * self.noise.random()


class LateChange(gym.Wrapper):
    """Flips the rewards after `after` episodes, which no episode before then shows."""

    def __init__(self, env, after=20):
        super().__init__(env)
        self.after, self.episodes = after, 0

    def count(self):
        self.episodes += 1

    def reset(self, **kwargs):
        self.count()
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, -reward if self.episodes > self.after else reward, *rest


class Iterating(LateChange):
    """Counts with an iterator, whose state can't be read."""

    def __init__(self, env):
        super().__init__(env)
        self.counter = itertools.count(1)

    def count(self):
        self.episodes = next(self.counter)


class IteratingEachEpisode(LateChange):
    """Each reset replaces its iterator, so a rebuild needs none of the old one's state."""

    def count(self):
        self.steps = itertools.count()


class SavingItself(Iterating):
    def state_dict(self):
        return {"next": self.episodes + 1}

    def load_state_dict(self, state):
        self.counter = itertools.count(state["next"])


EPISODES = {"count": 0}


class CountingInItsModule(LateChange):
    def count(self):
        EPISODES["count"] += 1
        self.episodes = EPISODES["count"]


STARTS = []


class ListingInItsModule(LateChange):
    def count(self):
        STARTS.append(self.after)
        self.episodes = len(STARTS)


class DiesOnce(gym.Wrapper):
    """Kills its process at its 70th step, if the file `fuse` exists."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 70:
            blow_fuse()
        return self.env.step(action)


def blow_fuse():
    try:
        os.remove("fuse")
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def wrapped(inner="Guess", wrappers=(), **kwargs):
    env = globals()[inner](**kwargs)
    for name in wrappers:
        env = globals()[name](env) if name in globals() else getattr(gym.wrappers, name)(env)
    return env


def vector(num_envs, mode, env, processes=False, **kwargs):
    kind = AsyncVectorEnv if processes else SyncVectorEnv
    return kind([lambda: globals()[env](**kwargs)] * num_envs, autoreset_mode=AutoresetMode[mode])


class Pair(ParallelEnv):
    """Two agents name a coin for three steps. After 30 episodes they are paid for naming its other side."""

    metadata, render_mode, possible_agents = {}, None, ["a", "b"]

    def __init__(self):
        self.episodes = self.steps = 0

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def look(self):
        self.coin = int(self.generator.integers(2))
        return dict.fromkeys(self.possible_agents, self.coin)

    def reset(self, seed=None, options=None):
        self.generator, self.agents, self.time = np.random.default_rng(seed), list(self.possible_agents), 0
        self.episodes += 1
        return self.look(), {agent: {} for agent in self.agents}

    def pay(self, actions):
        return {agent: float((action == self.coin) != (self.episodes > 30)) for agent, action in actions.items()}

    def step(self, actions):
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.steps == 70:
            blow_fuse()
        rewards, over = self.pay(actions), dict.fromkeys(actions, self.time == 3)
        self.agents = [] if self.time == 3 else self.agents
        return self.look(), rewards, over, dict.fromkeys(actions, False), {agent: {} for agent in actions}


def pair_in_turns():
    return parallel_to_aec(type("Pair", (Pair,), {"metadata": {"name": "pair"}, "__module__": __name__})())


class Table(Guess):
    """Its episodes walk through 8 MB of data, of which it keeps a view."""

    def __init__(self):
        super().__init__(length=1)
        self.data, self.cursor = np.random.default_rng(0).normal(size=(10**6, 2)).astype(np.float32), 0

    def look(self):
        self.cursor += 1
        self.rest = self.data[self.cursor :]
        self.seen = self.rest[0]
        return self.seen


class Windows(Guess):
    """Its episode number k pays `offset` + k in all, and is a success if k is a multiple of four."""

    def __init__(self, offset=0, ending=True):
        super().__init__(length=5 if ending else -1)
        self.offset, self.window = offset, -1

    def reset(self, **kwargs):
        self.window += 1
        return super().reset(**kwargs)

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        success = {"is_success": True} if truncated and self.window % 4 == 0 else {}
        return observation, (self.offset + self.window) / 5, terminated, truncated, {"time": self.time, **success}


class PairWindows(Pair):
    def pay(self, actions):
        return dict.fromkeys(actions, (self.episodes - 1) / 3)


class Unseeded(Guess):
    """Ignores its seed at one step of each `every`th episode."""

    def __init__(self, length=5, every=1, own_generator=True):
        super().__init__(length)
        self.every, self.episodes, self.generator = every, 0, np.random.default_rng() if own_generator else None

    def pay(self, action):
        self.episodes += (last := self.time == self.length - 1)
        if last and self.episodes % self.every == 0:
            return (self.generator or np.random.default_rng()).normal()
        return super().pay(action)


class UnseededPair(Pair):
    def pay(self, actions):
        return dict.fromkeys(actions, np.random.default_rng().normal() * (self.time == 3))


class SetOrder(Guess):
    action_space = spaces.Discrete(6)

    def __init__(self):
        super().__init__()
        self.moves = list({"n", "e", "s", "w", "up", "down"})

    def pay(self, action):
        return float(len(self.moves[action]) + ord(self.moves[action][0]))


class ProcessId(Guess):
    def pay(self, action):
        return float(os.getpid())


CLOCK = [0]


class SharedClock(Guess):
    """Every episode lasts four steps, unless another copy moves the clock."""

    def __init__(self, noisy=False):
        super().__init__()
        self.noisy = noisy

    def reset(self, seed=None, options=None):
        CLOCK[0] = 0
        return super().reset(seed=None if self.noisy else seed)

    def step(self, action):
        CLOCK[0] += 1
        return self.look(), 1.0, CLOCK[0] >= 4, False, {}


class SharedClockPair(Pair):
    def reset(self, seed=None, options=None):
        CLOCK[0] = 0
        return super().reset(seed)

    def step(self, actions):
        self.time, CLOCK[0] = CLOCK[0], CLOCK[0] + 1
        return super().step(actions)


class StartsOnce(Guess):
    has_started = False

    def __init__(self):
        super().__init__()
        if StartsOnce.has_started:
            os.abort()
        StartsOnce.has_started = True


class OnAPort(Guess):
    """It holds an abstract socket, which no other process can have under the same name."""

    def __init__(self, address, env_index=0):
        super().__init__()
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(f"\0{address}-{env_index}")
        with open("indices", "a") as file:
            print(env_index, file=file)

    def close(self):
        self.socket.close()


def on_one_port(address):
    return OnAPort(address)


class Intruder(Guess):
    """It moves into a folder that it then needs, and ignores Ctrl-C. At its 40th step, it presses that."""

    def __init__(self):
        super().__init__()
        os.chdir("simulator")
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.steps = 0

    def pay(self, action):
        self.steps += 1
        if self.steps == 40:
            os.kill(os.getpid(), signal.SIGINT)
        return float(Path("reward.txt").read_text())


class Doors(gym.Env):
    """One of three doors is shut, from the step `since` on. Taking it is an error."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self, since=0, in_info=False):
        self.since, self.in_info, self.steps = since, in_info, 0

    def legal(self):
        return (np.arange(3) != self.shut) | (self.steps < self.since) | (self.time == 0 and self.in_info)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shut, self.time = int(self.np_random.integers(3)), 0
        return self.shut, {}

    def step(self, action):
        assert self.since or self.legal()[action], "it took a shut door"
        self.time, self.steps = self.time + 1, self.steps + 1
        info = {"action_mask": self.legal()} if self.in_info and self.steps >= self.since else {}
        return self.shut, 1.0, self.time == 2 + self.shut, False, info


class DoorsWithAMethod(Doors):
    def action_masks(self):
        return self.legal()


class MaskingWrapper(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped.legal().tolist()


class PairWithAMethod(Pair):
    def action_masks(self):
        return {"a": [self.coin == 0, self.coin == 1], "b": [True, False]}

    def pay(self, actions):
        assert actions == {"a": self.coin, "b": 0}
        return super().pay(actions)


class Leaving(Pair):
    """`a` ends at the first step. It is then paid late, or respawns at once."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, actions):
        assert list(actions) == self.agents
        observations, _, terminated, truncated, infos = super().step(actions)
        if self.time == 1:
            (truncated if self.how == "cut" else terminated)["a"] = True
            self.agents = ["b"] if self.how == "paid" else self.agents
        return observations, {"a": 1.0, "b": 1.0}, terminated, truncated, infos


class Tensors(Guess):
    def step(self, action):
        import torch

        observation, _, terminated, truncated, _ = super().step(action)
        reward = 0.25 * torch.tensor(2.0, requires_grad=True)
        return observation, reward, terminated, truncated, {"cost": torch.tensor([3.0], dtype=torch.bfloat16)}


class Entities(gym.Env):
    """Up to five padded rows, with flags in a leaf of their own and in their last column."""

    observation_space = spaces.Dict(
        rows=spaces.Box(-50, 50, (6, 3)),
        present=spaces.Box(0, 1, (6,)),
        speed=spaces.Box(0, 100, (1,)),
        grid=spaces.Box(0, 255, (5, 5, 2), np.uint8),
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        present = (np.arange(6) < self.np_random.integers(1, 6)).astype(np.float32)
        rows = np.column_stack([self.np_random.uniform(20, 40, 6), self.np_random.uniform(-1, 0, 6), np.ones(6)])
        self.seen = {
            "rows": np.float32(rows * present[:, None]),
            "present": present,
            "speed": np.float32(self.np_random.uniform(60, 80, 1)),
            "grid": self.np_random.integers(6, size=(5, 5, 2), dtype=np.uint8),
        }
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action), True, False, {}


class ManyStates(gym.Env):
    """Of a million states, it visits eight, and each has its own right action."""

    observation_space, action_space = spaces.Discrete(10**6, start=5), spaces.Discrete(2)
    ANSWERS = {5: 0, 6: 1, 105: 1, 106: 0, 10_005: 1, 10_006: 0, 777_777: 0, 10**6 + 4: 1}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = list(self.ANSWERS)[self.np_random.integers(8)]
        return self.state, {}

    def step(self, action):
        return self.state, float(action == self.ANSWERS[self.state]), True, False, {}
