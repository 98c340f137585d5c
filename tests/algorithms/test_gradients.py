"""PPO's and IMPALA's written-out gradients, against autograd's of the papers' losses."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from rig import Rig, small_job, task

from trouper.algorithms.base import assess
from trouper.algorithms.batch import Batch
from trouper.algorithms.regularisers import bounds_losses
from trouper.devices.base import Device
from trouper.devices.team import ALONE
from trouper.maths.returns import gae, vtrace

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
        targets = model.fit_targets(found.values.flatten() + advantages, batch.valid.flatten(), ALONE)
        advantages = (advantages - mean(advantages)) / mean((advantages - mean(advantages)) ** 2).sqrt()
    ratios = (found.log_probs - batch.log_probs.flatten()).exp()
    assert 0.1 < mean(((ratios - 1).abs() > 0.2).float()) < 0.9
    return -mean(torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)), targets


def impala_loss(model, batch, found, mean):
    with torch.no_grad():
        rest = batch.terminated, batch.truncated, found.log_probs.view_as(found.values) - batch.log_probs, 0.99
        returns, advantages = vtrace(batch.rewards, found.values, found.next_values, *rest)
        targets = model.fit_targets(returns.flatten(), batch.valid.flatten(), ALONE)
    return -mean(found.log_probs * advantages.flatten() / model.value_deviation), targets


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["ppo", "impala"])
def test_the_gradients_and_losses_are_autograds(name, case):
    (env, network), bounded = CASES[case], name == "ppo" and case == "box"
    algorithm = {"name": name, "minibatches": 1, "max_grad_norm": None, "entropy_weight": ENTROPY}
    algorithm |= {"value_weight": VALUE} | ({"epochs": 1, "bounds_weight": BOUNDS * bounded} if name == "ppo" else {})
    rig = Rig(small_job(env, envs=3, length=30, algorithm=algorithm, network=network))
    learner, noise = rig.learner, np.random.default_rng(0)
    torch.manual_seed(0)
    for parameter in learner._model.parameters():
        parameter.data.add_(torch.randn_like(parameter) * (0.3 if bounded else 0.05))
    fragments = [
        replace(own, log_probs=own.log_probs + noise.normal(0, 0.3, own.log_probs.shape).astype("f"))
        for own in rig.collect()
    ]

    model, batch = copy.deepcopy(learner._model), Batch.join([Batch.of(own, Device()) for own in fragments])
    found = assess(model, batch)

    def mean(values):
        return values[batch.valid.flatten()].mean()

    policy, targets = (ppo_loss if name == "ppo" else impala_loss)(model, batch, found, mean)
    losses = {"policy_loss": policy, "value_loss": mean((found.predictions - targets) ** 2)}
    losses["entropy"] = mean(found.entropies)
    loss = policy + VALUE * losses["value_loss"] - ENTROPY * losses["entropy"]
    if bounded:
        outputs = model.policy(model.encode(batch.all_observations())["flat"][: batch.valid.numel()])
        losses["bounds_loss"] = mean(bounds_losses(outputs))
        assert losses["bounds_loss"] > 0
        loss = loss + BOUNDS * losses["bounds_loss"]
    expected = torch.autograd.grad(loss, list(model.parameters()))

    metrics = rig.learn(fragments)
    written_out = learner._algorithm._optimiser.gradients(list(learner._model.parameters()))
    torch.testing.assert_close(written_out, expected, atol=2e-5, rtol=1e-3)
    assert {key: metrics[key] for key in losses} == pytest.approx(
        {key: value.item() for key, value in losses.items()}, rel=1e-4, abs=1e-5
    )
