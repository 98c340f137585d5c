"""Sample Factory. Switches: `envpool`, always; `serial` (one process), or `w1` or `w2` rollout workers.

Its V-trace switch crashes as released, so this is its APPO with one epoch and GAE: one gradient step a batch.
Sampling is batched, and normalisation is off. Only a serial run uses the setting's threads: its workers take one each.
"""

import os
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from batched import Batched
from protocol import Result, Setting, Window, run
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

SHARED = """
    --device=cpu --seed=0 --restart_behavior=overwrite --log_to_file=False --save_best_after=1000000000000
    --batched_sampling=True --num_envs_per_worker=1 --worker_num_splits=1 --set_workers_cpu_affinity=False
    --rollout=32 --num_epochs=1 --num_batches_per_epoch=1 --use_rnn=False
    --normalize_input=False --normalize_returns=False
"""
CARTPOLE = "--batch_size=2048 --encoder_mlp_layers 64 64 --nonlinearity=tanh --actor_critic_share_weights=False"
PONG = "--batch_size=512 --encoder_conv_architecture=convnet_atari --nonlinearity=relu --obs_scale=255"


class Agents(gymnasium.Env):
    """Sample Factory takes a batch of envs as one env with many agents."""

    def __init__(self, envs: Batched) -> None:
        self.envs, self.num_agents = envs, envs.count
        self.observation_space, self.action_space = envs.observation_space, envs.action_space

    def reset(self, **_: object) -> tuple[np.ndarray, dict[str, Any]]:
        return self.envs.reset(), {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        return *self.envs.step(actions), {}


def make_env(count: int, setting: Setting, env_id: str, _: object, place: Any, render_mode: None = None) -> Agents:
    return Agents(Batched(env_id, count, setting, seed=count * place.env_id if place else 0))


def appo(env_id: str, count: int, options: str, setting: Setting, seconds: float) -> Result | None:
    workers, serial = 2 if setting.has("w2") else 1, setting.has("serial")
    register_env(env_id, partial(make_env, count // workers, setting))
    words = f"{SHARED} {options} --env={env_id} --num_workers={workers} --serial_mode={serial}".split()
    words.append(f"--default_niceness={os.nice(0)}")
    _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
    window = Window(seconds)

    def learned(runner: Any, report: dict[str, int], policy: int) -> None:
        # The report may be a batch or two old by now. The learner's count of updates is shared, and current.
        updates = int(runner.buffer_mgr.policy_versions[policy])
        if window.finished(updates * runner.cfg.batch_size, updates):
            runner.cfg.train_for_env_steps = 0

    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(learned)
    return None if runner.init() or runner.run() else window.result


if __name__ == "__main__":
    run(
        {
            "impala_cartpole": partial(appo, "CartPole-v1", 512, CARTPOLE),
            "impala_pong": partial(appo, "Pong-v5", 16, PONG),
        }
    )
