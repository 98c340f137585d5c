"""Stable-Baselines3 on the work of a job beside this file. Usage: python sb3.py WORK STEPS THREADS"""

import json
import sys
import time

import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env


def ppo_cartpole() -> tuple[BaseAlgorithm, int]:
    """The model, and the steps of its warm-up. By default it has separate 64x64 tanh networks and no early stop."""
    envs = make_vec_env("CartPole-v1", 64, seed=0)
    return PPO("MlpPolicy", envs, n_steps=128, n_epochs=4, batch_size=64 * 128 // 4, seed=0, device="cpu"), 64 * 128


def sac_halfcheetah() -> tuple[BaseAlgorithm, int]:
    """By default it has 256x256 ReLU networks, two critics, a batch of 256 and a tuned temperature."""
    envs = make_vec_env("HalfCheetah-v5", 4, seed=0)
    return SAC("MlpPolicy", envs, learning_starts=500, train_freq=1, gradient_steps=4, seed=0, device="cpu"), 600


def main(work: str, steps: int, threads: int) -> None:
    torch.set_num_threads(threads)
    model, warm_up = {"ppo_cartpole": ppo_cartpole, "sac_halfcheetah": sac_halfcheetah}[work]()
    model.learn(warm_up)
    started = time.perf_counter()
    model.learn(steps - warm_up, reset_num_timesteps=False)
    rate = (model.num_timesteps - warm_up) / (time.perf_counter() - started)
    print(json.dumps({"env_steps": model.num_timesteps, "steps_per_second": rate}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
