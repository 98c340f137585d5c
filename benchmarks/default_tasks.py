"""The tasks on which defaults are compared, and how a policy is scored on one. It imports neither library."""

import importlib
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium

LARGE_REWARDS = "default_tasks:large_rewards"
FIRST_SEED, MOST_STEPS = 10**6, 30_000  # of the episodes that are scored
_MODULES = {"MiniGrid-": "minigrid", "popgym-": "popgym", "dm_control/": "shimmy"}


class Task(NamedTuple):
    env: str
    algorithm: str
    steps: str  # those of the tuned score, where there is one
    tuned: float | None = None  # from RL Baselines3 Zoo, whose MuJoCo envs are v3 and whose LunarLander is v2
    episodes: int = 100


TASKS = {
    "cartpole": Task("CartPole-v1", "ppo", "100k", 500),
    "acrobot": Task("Acrobot-v1", "ppo", "1M", -73.5),
    "mountaincar": Task("MountainCar-v0", "dqn", "120k", -100.8),
    "pendulum": Task("Pendulum-v1", "sac", "20k", -157.0),
    "mountaincar-box": Task("MountainCarContinuous-v0", "auto", "50k", 94.7),
    "frozenlake": Task("FrozenLake-v1", "ppo", "300k", episodes=1000),
    "taxi": Task("Taxi-v4", "ppo", "1M"),
    "lander": Task("LunarLander-v3", "ppo", "1M", 242.1),
    "lander-dqn": Task("LunarLander-v3", "dqn", "100k", 154.4),
    "hopper": Task("Hopper-v5", "ppo", "1M", 2410, 20),
    "walker": Task("Walker2d-v5", "ppo", "1M", 3479, 20),
    "swingup": Task("dm_control/cartpole-swingup-v0", "auto", "40k", episodes=10),
    "doorkey": Task("MiniGrid-DoorKey-5x5-v0", "ppo", "100k", 0.964),
    "breakout": Task("MinAtar/Breakout-v1", "ppo", "300k"),
    "higher-lower": Task("popgym-HigherLowerEasy-v0", "ppo", "300k"),
    "highway": Task("highway_env:highway-fast-v0", "dqn", "10k", episodes=30),
    "large-rewards": Task(LARGE_REWARDS, "ppo", "300k"),
}


def large_rewards() -> gymnasium.Env:
    """Pendulum, with rewards of down to -16,000 a step."""
    return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: 1000 * reward)


def make(name: str) -> gymnasium.Env:
    if name == LARGE_REWARDS:
        return large_rewards()
    if name.startswith("MinAtar/") and name not in gymnasium.registry:
        importlib.import_module("minatar.gym").register_envs()
    for start, module in _MODULES.items():
        if name.startswith(start):
            importlib.import_module(module)
    return gymnasium.make(name)


def score(env: gymnasium.Env, act: Callable[[Any, Any], Any], episodes: int) -> float:
    """Gives the mean return, over episodes that start alike for every policy. `act` also takes any action mask."""
    returns = []
    for episode in range(episodes):
        (seen, info), total = env.reset(seed=FIRST_SEED + episode), 0.0
        for _ in range(MOST_STEPS):
            seen, reward, terminated, truncated, info = env.step(act(seen, info.get("action_mask")))
            total += float(reward)
            if terminated or truncated:
                break
        returns.append(total)
    return fmean(returns)
