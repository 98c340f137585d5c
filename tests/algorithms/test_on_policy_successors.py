"""PQN, PPG and RPO, against their papers' targets and losses written out."""

import copy

import pytest
import torch
from rig import Rig, rows, small_job, toy, train
from updates import assert_gradients

import trouper


def test_pqns_targets_are_pengs_returns_over_the_legal_actions():
    algorithm = {"name": "pqn", "epochs": 1, "minibatches": 1, "gamma": 0.9, "q_lambda": 0.7}
    rig = Rig(small_job(toy("Strict", mask="info"), algorithm=algorithm, length=7))
    rollout, pqn = rig.rollout(rig.collect()), rig.learner.algorithm
    following = pqn.model(rollout.next_inputs).values.masked_fill(~rollout.next_inputs.mask, -1e9).amax(1).view(7, -1)
    targets = torch.zeros(7, 4)
    for t in reversed(range(7)):
        later = following[t] if t == 6 else 0.3 * following[t] + 0.7 * targets[t + 1]
        targets[t] = rollout.rewards[t] + 0.9 * torch.where(rollout.truncated[t], following[t], later)
    values = pqn.model(rollout.inputs).value(rollout.actions.flatten())
    expected = (values - targets.flatten()).square().mean().item()
    with rig.learner._context.active():
        assert float(pqn.update(rollout)["value_loss"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("ending", "least", "most"), [("truncated", 9.7, 10.3), ("both", 2.4, 3.8)])
def test_pqn_bootstraps_at_a_time_limit_and_not_at_a_termination(ending, least, most):
    env = toy("Counter", "NEXT_STEP", length=5, constant=True, ending=ending)
    train(small_job(env, steps=1500, algorithm={"name": "pqn", "gamma": 0.9, "lr": 0.01, "minibatches": 1}))
    assert least < trouper.load_policy("run").q_values([0.0]).max() < most


def test_ppgs_phases():
    algorithm = {"name": "ppg", "policy_rounds": 2, "auxiliary_epochs": 1, "max_grad_norm": None, "clone_weight": 3}
    rig = Rig(small_job("CartPole-v1", algorithm=algorithm | {"lr": 0.01}, network={"encoder": "own_code:Habits"}))
    assert ["auxiliary_loss" in rig.learn() for _ in range(5)] == [False, True, False, True, False]
    ppg, rollout = rig.learner.algorithm, rig.rollout(rig.collect())
    columns = {"returns": rollout.rewards.cumsum(0), "targets": rollout.rewards, "advantages": 0 * rollout.rewards}
    (batch,) = rollout.minibatches(1, **columns)
    model, head, old = copy.deepcopy((ppg.model, ppg.auxiliary_head, ppg.old_model.network))

    features, targets = model.encoder(batch.inputs), model.normalize_values(batch.returns)
    hidden = model.policy[1](model.policy[0](features).tanh()).tanh()
    policies = (
        torch.distributions.Categorical(logits=own)
        for own in (old(batch.inputs).policy.logits, model.policy[2](hidden))
    )
    errors = torch.cat([head(hidden), model.critic(features.detach())], 1) - targets[:, None]
    losses = 0.5 * errors.square().sum(1) + 3 * torch.distributions.kl_divergence(*policies)
    loss = losses[batch.weights > 0].mean()
    with rig.learner._context.active():
        ppg.auxiliary_step(batch)
        learning = [own for own in (*model.parameters(), *head.parameters()) if own.requires_grad]
        assert_gradients(ppg.auxiliary_optimizer, loss, learning)
        ppg.config = ppg.config.model_copy(update={"entropy_weight": 0.0})
        ppg.policy_step(batch)
    gradients = dict(zip(ppg.optimizer.parameters, ppg.optimizer._gradient_views, strict=True))
    assert not any(gradients[own].any() for own in ppg.model.encoder.parameters() if own.requires_grad)
    assert all(gradients[own].any() for own in ppg.model.critic.parameters())


def test_rpo_moves_a_gaussians_mean_by_uniform_noise():
    """With a deviation of 1, a shift z gives a KL of z^2 / 2, whose mean over U(-a, a) is a^2 / 6."""
    algorithm = {"rpo_alpha": 0.6, "lr": 0, "epochs": 4}
    train(small_job("Pendulum-v1", algorithm=algorithm, envs=32, length=64, steps=4096))
    assert rows("run")[0]["kl"] == pytest.approx(0.06, rel=0.1)
