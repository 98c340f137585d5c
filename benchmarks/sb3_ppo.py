"""Stable-Baselines3 on the work of ppo_cartpole.yaml. Usage: python sb3_ppo.py STEPS THREADS"""

import json
import sys
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

ROUND = 64 * 128


def main(steps: int, threads: int) -> None:
    torch.set_num_threads(threads)
    envs = make_vec_env("CartPole-v1", 64, seed=0)
    # Its default policy is two separate 64x64 tanh networks, and it has no early stop by default.
    model = PPO("MlpPolicy", envs, n_steps=128, n_epochs=4, batch_size=ROUND // 4, seed=0, device="cpu")
    model.learn(ROUND)
    started = time.perf_counter()
    model.learn(steps - ROUND, reset_num_timesteps=False)
    rate = (model.num_timesteps - ROUND) / (time.perf_counter() - started)
    print(json.dumps({"env_steps": model.num_timesteps, "steps_per_second": rate}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
