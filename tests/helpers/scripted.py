"""Fragments of numbered steps, and a slow account of what a replay of them must hold."""

import time
from dataclasses import dataclass

import numpy as np

from trouper.actions import Ranges
from trouper.experience import Episodes, Fragment
from trouper.replay.layout import Layout
from trouper.replay.settings import ReplaySettings
from trouper.replay.shard import ReplayPlan, ReplayShard
from trouper.spaces import Leaf, Spaces, Stacks

GAMMA = 0.5


@dataclass
class Step:
    number: int  # which is also its action and its reward
    observation: np.ndarray
    next_observation: np.ndarray
    terminated: bool
    truncated: bool


class Script:
    """One env shard. Its observations are stacks [2, depth] of frames that are never seen twice."""

    def __init__(self, seed, envs, shard=0, depth=1, ending=0.2, fillers=False, padding="repeat", glitches=0.0):
        self.random, self.shard, self.depth = np.random.default_rng(seed), shard, depth
        self.ending, self.fillers, self.padding, self.glitches = ending, fillers, padding, glitches
        self.steps = [[] for _ in range(envs)]
        self.count = 10_000 * shard
        self.restart()

    def restart(self):
        """Abandons the episodes that are under way, as an inexact resume does."""
        for steps in filter(None, self.steps):
            steps[-1].truncated = True
        self.now = [self.first_stack(self.padding) for _ in self.steps]
        self.live = [True] * len(self.steps)

    def frame(self):
        return self.random.random((2, 1))

    def first_stack(self, padding):
        frame = self.frame()
        pads = {"repeat": lambda: frame, "zero": lambda: 0 * frame, "other": self.frame}[padding]
        return np.hstack([*(pads() for _ in range(self.depth - 1)), frame])

    def fragment(self, length):
        shape = (length, len(self.steps))
        observations, finals, numbers = [np.array(self.now)], [], np.full(shape, -1, np.float32)
        terminated, truncated, valid = np.zeros((3, *shape), bool)
        for t in range(length):
            for env, steps in enumerate(self.steps):
                if not self.live[env]:
                    self.now[env], self.live[env] = self.first_stack(self.padding), True
                    continue
                self.count += 1
                after = np.hstack([self.now[env][:, 1:], self.frame()])
                if self.random.random() < self.glitches:
                    after = self.first_stack("other")
                flags = self.random.random(2) < self.ending
                steps.append(Step(self.count, self.now[env], after, *flags))
                numbers[t, env], valid[t, env], (terminated[t, env], truncated[t, env]) = self.count, True, flags
                self.now[env] = after
                if flags.any():
                    finals.append(after)
                    self.live[env] = not self.fillers
                    self.now[env] = after if self.fillers else self.first_stack(self.padding)
            observations.append(np.array(self.now))
        return Fragment(
            shard=self.shard,
            number=0,
            version=0,
            observations={"obs": np.array(observations)},
            actions=numbers[..., None],
            log_probs=np.zeros(shape, np.float32),
            rewards=numbers,
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            steps=valid.sum(),
            running_returns=np.zeros((0, shape[1])),
            memory=np.zeros((shape[1], 0), np.float32),
            final_observations={"obs": np.array(finals).reshape(-1, 2, self.depth)},
            episodes=Episodes(*np.zeros((3, 0))),
            info={},
            seconds=0,
        )

    def expected(self, n_step):
        """For each step's number: its observation, reward, discount and next observation."""
        answers = {}
        for steps in self.steps:
            for i, first in enumerate(steps):
                reward, discount = 0, 1
                for step in steps[i : i + n_step]:
                    reward, discount = reward + discount * step.number, discount * GAMMA * (not step.terminated)
                    if step.terminated or step.truncated:
                        break
                answers[first.number] = first.observation, reward, discount, step.next_observation
        return answers


def replay_shard(envs, slots, index=0, depth=1, segment_bytes=2**30, firsts=(0, 2, 4), **settings):
    leaf = Leaf(name="obs", path=(), kind="real", shape=(2, depth), dtype="float64")
    spaces = Spaces(leaves=(leaf,), action=Ranges(shape=(1,), dtype="float32", low=(-1,), high=(1,)))
    layout = Layout(spaces, Stacks(depth=depth, outer_sizes={"obs": 2} if depth > 1 else {}))
    return ReplayShard(
        ReplayPlan(index, 0, layout, ReplaySettings(**settings), GAMMA, envs, slots, firsts, segment_bytes)
    )


def numbers(draw):
    return draw.transitions.actions[:, 0].astype(int)


def everything(shard):
    """A draw that is all but sure to hold each of a small shard's steps."""
    stats = shard.stats()
    return shard.draw(0, 40 * stats.size, stats)


class Dawdler:
    """A worker that takes its time."""

    def compute(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            pass
        return "done"

    def sleep(self, seconds):
        time.sleep(seconds)
        return "done"

    def close(self):
        pass
