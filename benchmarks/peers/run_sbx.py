"""SBX, which is Stable-Baselines3 in JAX. It takes the switches of run_sb3.py, and `t1` gives XLA one thread."""

import os
from typing import Any

import sbx
from protocol import run, tune_torch
from run_sb3 import Library, works


class Updates:
    """SBX counts PPO's epochs, and the other algorithms' gradient steps."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._each = model.n_envs * model.n_steps // model.batch_size if isinstance(model, sbx.PPO) else 1

    @property
    def count(self) -> int:
        return int(self._model._n_updates * self._each)


class Sbx(Library):
    ppo, sac, dqn = sbx.PPO, sbx.SAC, sbx.DQN

    def adam(self, **options: float) -> dict[str, Any]:
        return {"optimizer_kwargs": options}

    def q_network(self) -> dict[str, Any]:
        return {"net_arch": [256, 256]}

    def updates(self, model: Any) -> Updates:
        return Updates(model)


def tune(threads: int) -> None:
    """XLA reads its settings at the first computation. torch only holds the buffers."""
    tune_torch(1)
    if threads == 1:
        os.environ |= {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "NPROC": "1"}


if __name__ == "__main__":
    run(works(Sbx()), tune)
