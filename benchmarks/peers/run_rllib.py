"""RLlib, on its current API stack. Switches: `w1` or `w2` env runners (else sampling is local); `tuned`.

The learner stays in the driver, which saves a process on two cores. CartPole and Pong use their native vector envs.
RLlib adds a row to every episode chunk for bootstrapping, so it takes a few more gradient steps than the work asks for.
Its IMPALA learns from whole rollouts of an env runner, in minibatches of the work's batch size.
Pong's network is a module of ours, so that frames travel as bytes. SAC replays uniformly, as the other peers do.
`tuned` is RLlib's published CartPole PPO example; without it, solve_cartpole uses PPO's defaults. Either way 16
local envs take the place of two env runners with one each.
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# Ray reads these as it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # listen on loopback
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
os.environ["HOME"] = os.getcwd()

import gymnasium
import psutil
import ray
import torch
from protocol import Result, Setting, Solving, Updates, Window, run
from ray.rllib.algorithms import AlgorithmConfig, IMPALAConfig, PPOConfig, SACConfig
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.tune import register_env
from torch import nn

POLL_SECONDS = 0.02  # By default IMPALA's driver polls without waiting, which takes a core.
SMALL = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False)


class NatureCnn(TorchRLModule, ValueFunctionAPI):
    def setup(self) -> None:
        self.trunk = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        )
        self.policy, self.value = nn.Linear(512, int(self.action_space.n)), nn.Linear(512, 1)

    def _forward(self, batch: dict[str, Any], **_: object) -> dict[str, torch.Tensor]:
        return {"action_dist_inputs": self.policy(self.trunk(batch["obs"] / 255))}

    def _forward_train(self, batch: dict[str, Any], **_: object) -> dict[str, torch.Tensor]:
        embeddings = self.trunk(batch["obs"] / 255)
        return {"action_dist_inputs": self.policy(embeddings), "embeddings": embeddings}

    def compute_values(self, batch: dict[str, Any], embeddings: torch.Tensor | None = None) -> torch.Tensor:
        return self.value(self.trunk(batch["obs"] / 255) if embeddings is None else embeddings).squeeze(-1)


def make_pong(context: dict[str, Any]) -> gymnasium.vector.VectorEnv:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", context["num_envs"])


@contextmanager
def local_ray() -> Iterator[None]:
    # Without this file in its home, Ray's head asks cloud metadata addresses where it is.
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as scratch:
        try:
            ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False, _temp_dir=scratch)
            yield
        finally:
            started = psutil.Process().children(recursive=True)
            ray.shutdown()
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=1)


def spread(config: AlgorithmConfig, setting: Setting, envs: int, length: int) -> AlgorithmConfig:
    runners = 2 if setting.has("w2") else int(setting.has("w1"))
    return config.env_runners(
        num_env_runners=runners,
        num_envs_per_env_runner=envs // max(runners, 1),
        rollout_fragment_length=length,
        gym_env_vectorize_mode="sync" if config.env == "HalfCheetah-v5" else "vector_entry_point",
    )


def train(config: AlgorithmConfig, goal: Window | Solving) -> Result | None:
    config.learners(num_learners=0)
    if isinstance(goal, Window):
        config.reporting(min_time_s_per_iteration=0.5, min_sample_timesteps_per_iteration=1)
    with local_ray():
        register_env("Pong", make_pong)
        algorithm = config.build_algo()
        learner = algorithm.learner_group._learner
        updates = Updates(learner.get_optimizers_for_module("default_policy")[0][1])
        while True:
            steps = algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]
            if updates.count and goal.finished(steps, updates.count):
                break
        algorithm.stop()
    return goal.result


def ppo_cartpole(setting: Setting, seconds: float) -> Result | None:
    config = PPOConfig().environment("CartPole-v1").rl_module(model_config=SMALL)
    config.training(train_batch_size_per_learner=8192, minibatch_size=2048, num_epochs=4, use_kl_loss=False)
    return train(spread(config, setting, 64, 128), Window(seconds))


def impala_cartpole(setting: Setting, seconds: float) -> Result | None:
    config = IMPALAConfig().environment("CartPole-v1").rl_module(model_config=SMALL)
    config.training(train_batch_size_per_learner=2048, minibatch_size=2048, timeout_s_sampler_manager=POLL_SECONDS)
    return train(spread(config, setting, 512, 32), Window(seconds))


def impala_pong(setting: Setting, seconds: float) -> Result | None:
    config = IMPALAConfig().environment("Pong").rl_module(rl_module_spec=RLModuleSpec(NatureCnn))
    config.training(train_batch_size_per_learner=512, timeout_s_sampler_manager=POLL_SECONDS)
    return train(spread(config, setting, 16, 32), Window(seconds))


def sac_halfcheetah(setting: Setting, seconds: float) -> Result | None:
    model = DefaultModelConfig(fcnet_hiddens=[256, 256], fcnet_activation="relu")
    config = SACConfig().environment("HalfCheetah-v5").rl_module(model_config=model)
    config.training(
        train_batch_size_per_learner=256,
        training_intensity=256,
        num_steps_sampled_before_learning_starts=500,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 1_000_000},
    )
    return train(spread(config, setting, 4, 1), Window(seconds))


def solve_cartpole(setting: Setting, seed: float) -> Result | None:
    solving = Solving()
    returns: defaultdict[str, float] = defaultdict(float)

    def sampled(*, samples: list[Any], **_: object) -> None:
        for chunk in samples:
            returns[chunk.id_] += chunk.get_return()
            if chunk.is_done:
                solving.record([returns.pop(chunk.id_)])

    config = PPOConfig().environment("CartPole-v1").debugging(seed=int(seed)).callbacks(on_sample_end=sampled)
    if setting.has("tuned"):
        model = DefaultModelConfig(fcnet_hiddens=[32], fcnet_activation="linear", vf_share_layers=True)
        config.training(lr=3e-4, num_epochs=6, vf_loss_coeff=0.01).rl_module(model_config=model)
    return train(spread(config, setting, 16, 250), solving)


if __name__ == "__main__":
    run(
        {
            "ppo_cartpole": ppo_cartpole,
            "impala_cartpole": impala_cartpole,
            "impala_pong": impala_pong,
            "sac_halfcheetah": sac_halfcheetah,
            "solve_cartpole": solve_cartpole,
        }
    )
