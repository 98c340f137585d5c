"""Stable-Baselines3. Switches: `vector` or `envpool` (else its DummyVecEnv); `zoo` for solve_cartpole.

For SAC and DQN, a switch such as `g16` is the number of updates in each call of `train`.
Its default networks are the ones that the works ask for, and it has no early stop by default. Adam is fused.
`zoo` is RL Baselines3 Zoo's CartPole recipe, whose schedules reach zero at 100,000 steps: here they stop falling at a
tenth, so that a slow seed can finish. Without `zoo`, solve_cartpole uses PPO's defaults.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from batched import Batched
from protocol import GIVE_UP_STEPS, SAC_WORKS, Result, SacWork, Setting, Solving, Updates, Window, run
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

FOR_EVER = 10**12


class BatchedVecEnv(VecEnv):
    def __init__(self, envs: Batched) -> None:
        self.envs = envs
        super().__init__(envs.count, envs.observation_space, envs.action_space)
        self.no_infos: list[dict[str, Any]] = [{} for _ in range(envs.count)]

    def reset(self) -> np.ndarray:
        return self.envs.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, terminated, truncated = self.envs.step(self.actions)
        infos = self.no_infos.copy()
        for index in np.flatnonzero(truncated & ~terminated):
            infos[index] = {"TimeLimit.truncated": True, "terminal_observation": observations[index]}
        return observations, rewards, terminated | truncated, infos

    def get_attr(self, *_: object) -> list[None]:
        return [None] * self.num_envs

    def env_is_wrapped(self, *_: object) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        pass

    def _unused(self, *_: object) -> None:
        raise NotImplementedError

    set_attr = env_method = _unused


class UntilClosed(BaseCallback):
    def __init__(self, window: Window, updates: Updates) -> None:
        super().__init__()
        self.window, self.updates, self.finished = window, updates, False

    def _on_rollout_start(self) -> None:
        if self.updates.count:
            self.finished = self.window.finished(self.model.num_timesteps, self.updates.count)

    def _on_step(self) -> bool:
        return not self.finished


class UntilSolved(BaseCallback):
    def __init__(self, solving: Solving, updates: Updates) -> None:
        super().__init__()
        self.solving, self.updates = solving, updates

    def _on_step(self) -> bool:
        self.solving.record(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)
        return not self.solving.finished(self.model.num_timesteps, self.updates.count)


def make_envs(env_id: str, count: int, setting: Setting, seed: int = 0) -> VecEnv:
    if setting.has("vector") or setting.has("envpool"):
        return BatchedVecEnv(Batched(env_id, count, setting, seed))
    return DummyVecEnv([partial(gymnasium.make, env_id)] * count)


class Library:
    """What differs between Stable-Baselines3 and SBX, which has the same interface."""

    ppo: Any = PPO
    sac: Any = SAC
    dqn: Any = DQN

    def adam(self, **options: float) -> dict[str, Any]:
        return {"optimizer_kwargs": {"fused": True, **options}}

    def q_network(self) -> dict[str, Any]:
        return {"net_arch": [256, 256], **self.adam()}

    def updates(self, model: Any) -> Any:
        """Gives something whose `count` is the number of gradient steps so far."""
        return Updates((model.critic if isinstance(model, SAC) else model.policy).optimizer)


def make_ppo(library: Library, envs: VecEnv, seed: int = 0, **options: Any) -> Any:
    return library.ppo("MlpPolicy", envs, policy_kwargs=library.adam(eps=1e-5), seed=seed, device="cpu", **options)


def timed(library: Library, model: Any, seconds: float) -> Result | None:
    window = Window(seconds)
    model.learn(FOR_EVER, UntilClosed(window, library.updates(model)), log_interval=None)
    return window.result


def ppo(library: Library, env_id: str, count: int, epochs: int, setting: Setting, seconds: float) -> Result | None:
    envs = make_envs(env_id, count, setting)
    return timed(library, make_ppo(library, envs, n_steps=128, n_epochs=epochs, batch_size=count * 128 // 4), seconds)


def sac(library: Library, work: SacWork, setting: Setting, seconds: float) -> Result | None:
    updates, policy = setting.number("g"), {"net_arch": [work.width] * 2, **library.adam()}
    options = {"learning_starts": 500, "batch_size": work.batch_size, "policy_kwargs": policy, "device": "cpu"}
    envs = make_envs(work.env, 4, setting)
    model = library.sac("MlpPolicy", envs, train_freq=updates // 4, gradient_steps=updates, seed=0, **options)
    return timed(library, model, seconds)


def dqn_cartpole(library: Library, setting: Setting, seconds: float) -> Result | None:
    updates, envs = setting.number("g"), make_envs("CartPole-v1", 8, setting)
    options = {"learning_starts": 500, "batch_size": 128, "policy_kwargs": library.q_network(), "device": "cpu"}
    options |= {"target_update_interval": 1000, "exploration_fraction": 20_000 / FOR_EVER}
    model = library.dqn("MlpPolicy", envs, train_freq=updates // 2, gradient_steps=updates, seed=0, **options)
    return timed(library, model, seconds)


def solve_cartpole(library: Library, setting: Setting, seed: float) -> Result | None:
    budget = 2 * GIVE_UP_STEPS

    def decay(remaining: float) -> float:
        return max(0.1, 1 - (1 - remaining) * budget / 100_000)

    count, recipe = 1, {}
    if setting.has("zoo"):
        count, recipe = 8, {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
        recipe |= {"learning_rate": lambda left: 1e-3 * decay(left), "clip_range": lambda left: 0.2 * decay(left)}
    model = make_ppo(library, VecMonitor(make_envs("CartPole-v1", count, setting, int(seed))), int(seed), **recipe)
    solving = Solving()
    model.learn(budget, UntilSolved(solving, library.updates(model)), log_interval=None)
    return solving.result


def works(library: Library) -> dict[str, Callable[[Setting, float], Result | None]]:
    return {
        "ppo_cartpole": partial(ppo, library, "CartPole-v1", 64, 4),
        "ppo_halfcheetah": partial(ppo, library, "HalfCheetah-v5", 16, 10),
        **{name: partial(sac, library, work) for name, work in SAC_WORKS.items()},
        "dqn_cartpole": partial(dqn_cartpole, library),
        "solve_cartpole": partial(solve_cartpole, library),
    }


if __name__ == "__main__":
    run(works(Library()))
