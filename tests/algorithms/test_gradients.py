"""The gradients of the compiled steps, against autograd's of the papers' losses in plain torch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from rig import KUHN, Rig, replay_job, small_job, task, toy

from trouper.losses import gae, vtrace

ENTROPY, VALUE, BOUNDS = 0.3, 0.7, 0.2
CASES = {
    "discrete": ("CartPole-v1", {}),
    "box": ("Pendulum-v1", {"activation": "elu"}),
    "mixed, masked and pictured": (task("Console", picture=True), {"hidden": []}),
    "memory": (task("Cue"), {"memory": "gru", "memory_size": 8}),
    "privileged": (task("Privileged", box=True), {"critic_only": ["state"]}),
}


def ppo_loss(model, batch, found, mean):
    with torch.no_grad():
        flags = batch.terminated, batch.truncated
        advantages = gae(batch.rewards, found.values, found.next_values, *flags, 0.99, 0.95).flatten()
        targets = model.fit_values(found.values.flatten() + advantages, batch.valid.flatten())
        advantages = (advantages - mean(advantages)) / mean((advantages - mean(advantages)) ** 2).sqrt()
    ratios = (found.log_probs - batch.log_probs).flatten().exp()
    assert 0.1 < mean(((ratios - 1).abs() > 0.2).float()) < 0.9
    return -mean(torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)), targets


def impala_loss(model, batch, found, mean):
    with torch.no_grad():
        rest = batch.terminated, batch.truncated, found.log_probs - batch.log_probs, 0.99
        returns, advantages = vtrace(batch.rewards, found.values, found.next_values, *rest)
        targets = model.fit_values(returns.flatten(), batch.valid.flatten())
    return -mean(found.log_probs * advantages / model.value_scale), targets


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["ppo", "impala"])
def test_the_gradients_and_losses_are_autograds(name, case):
    (env, network), bounded = CASES[case], name == "ppo" and case == "box"
    algorithm = {"name": name, "minibatches": 1, "max_grad_norm": None, "entropy_weight": ENTROPY}
    algorithm |= {"value_weight": VALUE} | ({"epochs": 1, "bounds_weight": BOUNDS * bounded} if name == "ppo" else {})
    rig = Rig(job := small_job(env, envs=3, length=30, algorithm=algorithm, network=network))
    learner, noise = rig.learner, np.random.default_rng(0)
    torch.manual_seed(0)
    for parameter in learner.model.parameters():
        parameter.data.add_(torch.randn_like(parameter) * (0.3 if bounded else 0.05))
    fragments = [
        replace(own, log_probs=own.log_probs + noise.normal(0, 0.3, own.log_probs.shape).astype("f"))
        for own in rig.collect()
    ]

    model = Rig(job | {"resources": {"actors": 0, "kernels": False}}).learner.model
    model.load_state_dict(learner.model.state_dict())
    batch = rig.rollout(fragments, model)
    found = batch.evaluate()
    predictions = model.normalize_values(found.values).flatten()

    def mean(values):
        return values.flatten()[batch.valid.flatten()].mean()

    policy, targets = (ppo_loss if name == "ppo" else impala_loss)(model, batch, found, mean)
    losses = {"policy_loss": policy, "value_loss": mean((predictions - targets) ** 2)}
    losses["entropy"] = mean(found.entropies)
    loss = policy + VALUE * losses["value_loss"] - ENTROPY * losses["entropy"]
    if bounded:
        outputs = model.policy(batch.inputs.flat)
        losses["bounds_loss"] = mean((outputs.abs() - 1.1).relu().square().sum(1))
        assert losses["bounds_loss"] > 0
        loss = loss + BOUNDS * losses["bounds_loss"]
    expected = torch.autograd.grad(loss, list(model.parameters()))

    metrics = rig.learn(fragments)
    torch.testing.assert_close(learner.algorithm.optimizer._gradient_views, expected, atol=2e-5, rtol=1e-3)
    assert {key: metrics[key] for key in losses} == pytest.approx(
        {key: value.item() for key, value in losses.items()}, rel=1e-4, abs=1e-5
    )


EVERY_TERM = {"value_clip": 0.01, "bounds_weight": 1, "barrier_weight": 0.1, "magnet_weight": 0.5, "lr": 0.01}
FEW = {"updates_per_step": 0.1, "warmup_steps": 16, "weight_decay": 0.1}
JOBS = {
    "ppo with every term": small_job(task("Console"), algorithm=EVERY_TERM | {"epochs": 2, "critic_lr": 0.02}),
    "ppo in a league": small_job(KUHN, league={"scheme": "fictitious"}, algorithm={"epochs": 1}),
    "mmd in a league": small_job(KUHN, league={"average": False}),
    "impala on pictures": small_job(
        task("Console", picture=True), envs=9, algorithm={"name": "impala", "minibatches": 1}
    ),
    "sac": replay_job("sac", "Pendulum-v1", FEW, replay={"prioritized": True}),
    "masked sac": replay_job("sac", toy("Strict", mask="info"), FEW),
    "td3": replay_job("td3", "Pendulum-v1", FEW, network={"hidden": [16], "critic": {"batch_norm": True}}),
    "dqn": replay_job("dqn", "CartPole-v1", FEW, network={"hidden": [400, 400], "activation": "gelu"}),
    "c51": replay_job("dqn", "CartPole-v1", FEW | {"distributional": {"atoms": 11}}),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_compiled_update_is_the_eager_one_but_for_rounding(name, caplog):
    compiled, eager = (Rig(JOBS[name] | {"resources": {"actors": 0, "kernels": kernels}}) for kernels in (True, False))
    for _ in range(3):
        fragments = compiled.collect()
        assert compiled.learn(fragments) == pytest.approx(eager.learn(fragments), rel=2e-3, abs=2e-5)
    assert "runs eagerly" not in caplog.text
