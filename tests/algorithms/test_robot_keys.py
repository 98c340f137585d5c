"""The keys that come from rl_games."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from rig import Rig, rows, small_job, tensor, toy, train

import trouper
from trouper.api.export import export
from trouper.networks.mlp import Mlp


@pytest.mark.parametrize("weight", [0, 10])
def test_the_bounds_loss_brings_a_mean_back(weight):
    rig = Rig(small_job("Pendulum-v1", length=32, algorithm={"bounds_weight": weight, "lr": 0.003}))
    rig.learner.model.policy[-1].bias.data.fill_(6)
    for _ in range(4):
        metrics = rig.learn()
    assert (np.abs(rig.collect()[0].actions.mean()) < 2.5) == ("bounds_loss" in metrics) == bool(weight)


def test_the_reward_scale_changes_what_the_critic_learns_but_not_the_logs_or_the_value():
    normalize = {"reward_scale": 0.01, "values": False}
    env, algorithm = toy("Counter", reward=100, length=1, ending="terminated"), {"epochs": 8, "lr": 3e-3}
    train(small_job(env, algorithm=algorithm, normalize=normalize))
    assert (rows("run")[-1]["episode_return"], rows("run")[0]["value_loss"] < 1) == (100, True)
    assert trouper.load_policy("run").value([0]) == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize("standardised", [True, False])
def test_observations_and_actions_are_clipped_in_the_learner_the_policy_and_the_export(standardised):
    normalize = {"observations": standardised, "observation_clip": 0.5}
    env, algorithm = {**tensor("lab"), "action_clip": 0.02}, {"lr": 0.02, "epochs": 1, "minibatches": 1}
    train(small_job(env, 1, 8, algorithm=algorithm, normalize=normalize))
    assert max(abs(row["kl"]) for row in rows("run")) < 1e-6
    policy, far = trouper.load_policy("run"), np.array([[3, -3], [50, -70], [0, 0]], np.float32)
    first, second, third = (policy.value({"policy": row, "critic": [1, 1]}) for row in far)
    assert first == second != third
    actions = np.array([policy.act({"policy": row}) for row in far])
    assert np.abs(actions).max() == pytest.approx(0.02)
    export("run", Path("policy.onnx"))
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("policy.onnx").run(None, {"obs.policy": far})[0], actions, atol=1e-6
    )


def test_an_action_clip_is_in_the_policys_units_where_the_env_has_bounds():
    action = Rig(small_job({"id": "Pendulum-v1", "action_clip": 0.5})).plan.spaces.action
    assert action.to_env(np.array([[-3], [0.25], [3]])).tolist() == [[-1], [0.5], [1]]


@pytest.mark.parametrize("options", [{}, {"members": 2, "layer_norm": True}])
def test_bf16_gives_float32_outputs_and_gradients_close_to_the_exact_ones(options):
    x, results = torch.randn(64, 5, generator=torch.Generator().manual_seed(0)).requires_grad_(), []
    for bf16 in (False, True):
        torch.manual_seed(0)
        mlp = Mlp((5, 32, 32, 3), "elu", bf16=bf16, **options)
        results.append([outputs := mlp(x), *torch.autograd.grad(outputs.square().sum(), [x, *mlp.parameters()])])
    for exact, rough in zip(*results, strict=True):
        assert rough.dtype == torch.float32
        assert 0 < (rough - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("algorithm", ["ppo", {"name": "sac", "warmup_steps": 32, "batch_size": 8}])
def test_a_job_in_bf16_trains_pictures_and_saves_float32(algorithm):
    job = small_job(tensor("Arcade"), algorithm=algorithm, steps=64, network={"hidden": [16]})
    assert train(job, **{"resources.precision": "bf16"}).weights_sha256 != train(job, "exact").weights_sha256
    assert trouper.load_policy("run")._policy._arrays["policy.0.weight"].dtype == np.float32
