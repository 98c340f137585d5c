"""Magnetic mirror descent, against its returns and its gradient written out."""

import copy

import pytest
import torch
from rig import Rig, small_job, toy, train
from updates import assert_gradients

import trouper

NO_PENALTIES = {"entropy_weight": 0, "barrier_weight": 0, "magnet_weight": 0}


def warmed_up(**keys):
    """Gives a rig whose critic is no longer all zeros, and a new rollout."""
    algorithm = {"name": "mmd", "minibatches": 1, "max_grad_norm": None, "lr": 0.05, "critic_lr": 0.05, **keys}
    rig = Rig(small_job(toy("Strict", mask="info"), algorithm=algorithm, length=7, normalize={"values": False}))
    for _ in range(3):
        rig.learn()
    return rig, rig.rollout(rig.collect())


def probabilities(model, inputs):
    return model.policy(inputs.flat).masked_fill(~inputs.mask, -1e9).softmax(1)


def test_the_targets_are_those_of_expected_sarsa_lambda():
    rig, rollout = warmed_up(gamma=0.9, gae_lambda=0.7)
    model, after = rig.learner.model, rollout.next_inputs
    following = (probabilities(model, after) * model.critic(after.flat)).sum(1).view(7, -1)
    torch.testing.assert_close(rollout.values()[1], following)
    taken = model.critic(rollout.inputs.flat).gather(1, rollout.actions.view(-1, 1)).view(7, -1)
    targets = torch.zeros(7, 4)
    for t in reversed(range(7)):
        later = 0 if t == 6 else torch.where(rollout.truncated[t], 0, targets[t + 1] - taken[t + 1])
        targets[t] = rollout.rewards[t] + 0.9 * (following[t] + 0.7 * later)
    expected = (taken - targets).square().mean().item()
    with rig.learner._context.active():
        assert float(rig.learner.algorithm.update(rollout)["value_loss"]) == pytest.approx(expected, rel=1e-4)


def test_the_policy_gradient_is_exact_over_all_actions_however_wrong_the_critic_is():
    rig, rollout = warmed_up(value_weight=0, **NO_PENALTIES)
    mmd, (batch,) = rig.learner.algorithm, rollout.minibatches(1)
    weights, chances = list(mmd.model.policy.parameters()), probabilities(mmd.model, batch.inputs)
    true_values, found = torch.randn_like(chances), 0
    behaviour = batch.inputs.mask / batch.inputs.mask.sum(1, keepdim=True)
    for action in range(chances.shape[1]):
        given = {"actions": torch.full_like(batch.actions, action), "targets": true_values[:, action]}
        given |= {
            "log_probs": behaviour[:, action].clamp(min=1e-9).log(),
            "weights": batch.weights * behaviour[:, action],
        }
        with rig.learner._context.active():
            found = found + mmd.loss(trouper.Minibatch(inputs=batch.inputs, **given))[0]
    expected = -batch.mean((chances * true_values).sum(1))
    torch.testing.assert_close(torch.autograd.grad(found, weights), torch.autograd.grad(expected, weights))


def test_the_gradient_of_the_whole_loss():
    rig, rollout = warmed_up(entropy_weight=0.3, barrier_weight=0.2, magnet_weight=0.7, value_weight=2)
    mmd, (batch,) = rig.learner.algorithm, rollout.minibatches(1, targets=rollout.rewards)
    model, legal = copy.deepcopy(mmd.model), batch.inputs.mask
    chances, q, rows = probabilities(model, batch.inputs), model.critic(batch.inputs.flat), range(len(legal))
    logs, magnet = chances.clamp(min=1e-30).log(), mmd.magnet(batch.inputs).log_probs.clamp(min=-60)
    errors = batch.targets - q[rows, batch.actions]
    gains = (chances * q.detach()).sum(1) + logs[rows, batch.actions] * errors.detach()
    penalties = (chances * (0.3 * logs + 0.7 * (logs - magnet))).sum(1) - 0.2 * (legal * logs).sum(1) / legal.sum(1)
    with rig.learner._context.active():
        mmd.step(batch)
    assert_gradients(mmd.optimizer, (penalties - gains + 2 * errors.square()).mean(), model.parameters())


@pytest.mark.parametrize(("ending", "least", "most"), [("truncated", 9.5, 10.5), ("both", 2.4, 3.8)])
def test_it_bootstraps_at_a_time_limit_and_not_at_a_termination(ending, least, most):
    env = toy("Counter", "NEXT_STEP", length=5, constant=True, ending=ending)
    train(small_job(env, steps=3000, algorithm={"name": "mmd", "gamma": 0.9, "gae_lambda": 0.9}))
    assert least < trouper.load_policy("run").value([0.0]) < most
