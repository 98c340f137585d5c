"""Envs of every kind whose rewards follow a level that a callback sets, and callbacks that do so."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec
from rig import rows

SEEN, DONE = spaces.Box(-99, 99, (2,)), spaces.Discrete(2)


class Levels:
    """`bump` shows a call that is made twice or never, and `pay_once` one whose effect the env itself undoes."""

    level, bonus = 0, 0.0

    def bump(self, by=1):
        self.level += by

    def pay_once(self, amounts):
        self.bonus = float(amounts.sum())

    def reward(self):
        bonus, self.bonus = self.bonus, 0.0
        return self.level + bonus


class Walk(Levels, gym.Env):
    observation_space, action_space = SEEN, DONE

    def __init__(self, length=11):
        self.length, self.level, self.bonus = length, 0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.np_random.normal(size=2).astype(np.float32), {}

    def step(self, action):
        if Path("fail").exists():
            os.unlink("fail")
            raise RuntimeError("a passing fault")
        self.age += 1
        seen, info = self.np_random.normal(size=2).astype(np.float32), {"level": self.level}
        return seen, self.reward() * (action + 0.5), self.age == self.length, False, info


def vector(num_envs, kind="SyncVectorEnv"):
    return getattr(gym.vector, kind)([lambda: gym.wrappers.TimeLimit(Walk(), 9)] * num_envs)


class Pair(Levels, ParallelEnv):
    possible_agents, metadata, render_mode = ["a", "b"], {}, None

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return DONE

    def reset(self, seed=None, options=None):
        self.agents, self.age, self.generator = ["a", "b"], 0, np.random.default_rng(seed)
        return self.observe(), {"a": {}, "b": {}}

    def observe(self):
        return {agent: self.generator.normal(size=2).astype(np.float32) for agent in "ab"}

    def step(self, actions):
        self.age, reward = self.age + 1, self.reward()
        self.agents = self.agents if self.age < 5 else []
        rewards = {agent: reward * (action + 0.5) for agent, action in actions.items()}
        ended, never = dict.fromkeys("ab", not self.agents), dict.fromkeys("ab", False)
        return self.observe(), rewards, ended, never, {"a": {}, "b": {}}


def turns():
    return parallel_to_aec(Pair())


class Batch(Levels):
    single_observation_space, single_action_space = SEEN, DONE
    metadata = {"autoreset_mode": "SAME_STEP", "own_process": False}

    def __init__(self, num_envs):
        import torch

        self.num_envs, self.torch, self.age = num_envs, torch, 0

    def reset(self, seed=None, options=None):
        self.age = 0
        return self.torch.randn(self.num_envs, 2), {}

    def step(self, actions):
        self.age += 1
        ended = self.torch.full((self.num_envs,), self.age % 7 == 0)
        return self.torch.randn(self.num_envs, 2), self.reward() * (actions + 0.5), ended, ended & False, {}


class SavedBatch(Batch):
    """Its state leaves the level out."""

    def state_dict(self):
        return {"age": self.age, "bonus": self.bonus}

    def load_state_dict(self, state):
        vars(self).update(state)


class Teams(Batch):
    possible_agents, metadata = ["a", "b"], {"autoreset_mode": "DISABLED", "own_process": False}
    single_observation_space, single_action_space = {"a": SEEN, "b": SEEN}, {"a": DONE, "b": DONE}

    def reset(self, seed=None, options=None):
        return dict.fromkeys("ab", super().reset()[0]), {}

    def step(self, actions):
        seen, rewards, *rest = super().step(actions["a"])
        return dict.fromkeys("ab", seen), dict.fromkeys("ab", rewards), *rest


class Raiser:
    """Its schedule depends on its own state and on the run's score. It has no state_dict."""

    def __init__(self):
        self.calls, self.total = 0, 0.0

    def on_start(self, run):
        run.call_envs("bump")

    def on_round(self, run):
        self.calls, self.total = self.calls + 1, self.total + sum(run.returns)
        if self.calls % 3 == 0:
            run.call_envs("bump", by=1 + int(self.total) % 3)
        if self.calls % 4 == 1:
            run.call_envs("pay_once", np.random.rand(3))
        run.log("total", self.total)


class SavedRaiser(Raiser):
    def state_dict(self):
        return {"calls": self.calls, "total": self.total}

    def load_state_dict(self, state):
        vars(self).update(state)


def kill(run, role, rounds):
    """Ends the newest process of a role, once at each of these rounds."""
    if run.rounds in rounds and not (mark := Path(f"killed-{role}-{run.rounds}")).exists():
        mark.touch()
        os.kill([row["pid"] for row in rows(run.path, "events") if row.get("role") == role][-1], signal.SIGKILL)
