"""rl-games. Switches: `vector` or `envpool`, and `compile`.

Every work starts from the CartPole recipe that ships with it, and solve_cartpole keeps that recipe but for the device
and the env: a batched one replaces its Ray worker for each env. Its TensorBoard summaries can't be turned off.
"""

from contextlib import suppress
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
import torch
import yaml
from batched import Batched
from protocol import Result, Setting, Solving, Updates, Window, run
from rl_games.common import env_configurations, vecenv
from rl_games.common.algo_observer import AlgoObserver
from rl_games.common.ivecenv import IVecEnv
from rl_games.torch_runner import Runner

GAUSSIAN = {
    "mu_activation": "None",
    "sigma_activation": "None",
    "mu_init": {"name": "default"},
    "sigma_init": {"name": "const_initializer", "val": 0},
    "fixed_sigma": True,
}


class BatchedVecEnv(IVecEnv):
    def __init__(self, envs: Batched) -> None:
        self.envs = envs

    def reset(self) -> np.ndarray:
        return self.envs.reset()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        observations, rewards, terminated, truncated = self.envs.step(actions)
        return observations, rewards, terminated | truncated, {"time_outs": truncated}

    def get_env_info(self) -> dict[str, Any]:
        return {"observation_space": self.envs.observation_space, "action_space": self.envs.action_space}


class Finished(Exception):
    """An observer has no other way to end training."""


class Observer(AlgoObserver):
    def __init__(self, goal: Window | Solving) -> None:
        self.goal = goal
        self.env_steps = 0

    def after_init(self, algo: Any) -> None:
        self.algo = algo
        self.updates = Updates(algo.optimizer)

    def process_infos(self, infos: object, done_indices: torch.Tensor) -> None:
        if isinstance(self.goal, Solving) and len(done_indices):
            self.goal.record(self.algo.current_rewards[done_indices].flatten().tolist())

    def after_steps(self) -> None:
        self.env_steps += self.algo.curr_frames
        if self.updates.count and self.goal.finished(self.env_steps, self.updates.count):
            raise Finished


def cartpole_recipe() -> dict[str, Any]:
    return yaml.safe_load(files("rl_games").joinpath("configs/ppo_cartpole.yaml").read_text())["params"]


def train(params: dict[str, Any], env_id: str, setting: Setting, seed: int, goal: Window | Solving) -> Result | None:
    vecenv.register("BATCHED", lambda _, count, **__: BatchedVecEnv(Batched(env_id, count, setting, seed)))
    env_configurations.register("batched", {"vecenv_type": "BATCHED"})
    params |= {"seed": seed + 1, "torch_threads": setting.threads}  # It takes 0 for no seed.
    params["config"] |= {
        "env_name": "batched",
        "device": "cpu",
        "torch_compile": setting.has("compile"),
        "print_stats": False,
        "save_best_after": 10**9,
    }
    runner = Runner(Observer(goal))
    runner.load({"params": params})
    with suppress(Finished):
        runner.run({"train": True})
    return goal.result


def ppo(env_id: str, count: int, epochs: int, setting: Setting, seconds: float) -> Result | None:
    params = cartpole_recipe()
    params["network"]["mlp"] |= {"units": [64, 64], "activation": "tanh"}
    params["config"] |= {
        "num_actors": count,
        "horizon_length": 128,
        "mini_epochs": epochs,
        "minibatch_size": count * 128 // 4,
        "clip_value": False,
    }
    if env_id != "CartPole-v1":
        params |= {"algo": {"name": "a2c_continuous"}, "model": {"name": "continuous_a2c_logstd"}}
        params["network"]["space"] = {"continuous": GAUSSIAN}
        params["config"] |= {"entropy_coef": 0.0, "bounds_loss_coef": 0.0}
    return train(params, env_id, setting, 0, Window(seconds))


def solve_cartpole(setting: Setting, seed: float) -> Result | None:
    return train(cartpole_recipe(), "CartPole-v1", setting, int(seed), Solving())


if __name__ == "__main__":
    run(
        {
            "ppo_cartpole": partial(ppo, "CartPole-v1", 64, 4),
            "ppo_halfcheetah": partial(ppo, "HalfCheetah-v5", 16, 10),
            "solve_cartpole": solve_cartpole,
        }
    )
