"""Whole runs, which are too slow for the pretend GPU."""

import pytest
import torch
from rig import TENSOR_CARTPOLE, TENSOR_PENDULUM, small_job, train

from trouper.api.evaluation import evaluate_run

INLINE = {"resources.actors": 0}


def on_gymnasium(run, name):
    return evaluate_run(run, [f"env={name}", "evaluation.episodes=100"]).mean_return


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_ppo_learns_on_the_gpu_as_on_the_cpu(real_gpu, precision):
    for device in ("cpu", "cuda"):
        train("ppo-tensor-cartpole", device, **INLINE, **{"resources.device": device, "resources.precision": precision})
        assert on_gymnasium(device, "CartPole-v1") >= 475


@pytest.mark.parametrize("env", ["Pendulum-v1", TENSOR_PENDULUM])
def test_sac_learns_on_the_gpu_as_on_the_cpu(real_gpu, env):
    for device in ("cpu", "cuda"):
        train({"env": env, "algorithm": "sac", "steps": 15_000}, device, **INLINE, **{"resources.device": device})
        assert on_gymnasium(device, "Pendulum-v1") >= -250


def test_two_learners_on_nccl_stay_identical(real_gpu, caplog):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert train(small_job(TENSOR_CARTPOLE, 2, 64, steps=20_000, resources={"learners": 2})).updates
    assert not caplog.records  # The runner compares their weights at each checkpoint.
