"""The updates of the algorithms that build on SAC, TD3 and DQN, against their papers' losses written out."""

import copy
import math

import numpy as np
import pytest
import torch
from rig import replay_job, small_job, train
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from updates import BOX, MASKED, N, assert_gradients, noises, plain, setting

import trouper
from trouper.networks import BatchNorm
from trouper.networks.noisy import noisy_arrays


def sampled(policy, features, noise):
    outputs, squash = plain(policy, features), TanhTransform(cache_size=1)
    gaussian = Normal(outputs[:, :2], outputs[:, 2:].clamp(-20, 2).exp())
    actions = squash(gaussian.mean + gaussian.stddev * noise)
    return actions, TransformedDistribution(gaussian, squash).log_prob(actions).sum(1)


def each_critic(critics, features, actions, count=2):
    return torch.stack([plain(critics, torch.cat([features, actions], 1), i) for i in range(count)])


def pinball(quantiles, samples):
    """Of one transition."""
    total = 0
    for i, quantile in enumerate(quantiles):
        for error in samples - quantile:
            huber = error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5
            total = total + abs((i + 0.5) / len(quantiles) - float(error < 0)) * huber
    return total / len(quantiles) / len(samples)


def test_tqc():
    tqc, batch, update = setting("tqc", BOX, quantiles=4, dropped_quantiles=1)
    policy, critics, target, log_alpha = copy.deepcopy(
        (tqc.model, tqc.critics, tqc.target_critics.network, tqc.log_temperature)
    )
    alpha, (next_noise, noise), loss = log_alpha.exp().item(), noises(), 0
    next_actions, next_log_probs = sampled(policy, batch.next_inputs.flat, next_noise)
    following = each_critic(target, batch.next_inputs.flat, next_actions)
    for row, quantiles in enumerate(each_critic(critics, batch.inputs.flat, batch.actions).unbind(1)):
        kept = torch.tensor(sorted(following[:, row].flatten().tolist())[:6])
        targets = batch.rewards[row] + batch.discounts[row] * (kept - alpha * next_log_probs[row].item())
        loss += batch.weights[row] * sum(pinball(own, targets) for own in quantiles) / 2 / N
    actions, log_probs = sampled(policy, batch.inputs.flat, noise)
    policy_loss = alpha * log_probs.mean() - each_critic(critics, batch.inputs.flat, actions).mean()

    torch.testing.assert_close(update(1)["value_loss"], loss.detach())
    assert_gradients(tqc.critic_optimizer, loss, critics.parameters())
    tuning = log_alpha * (2 - log_probs.detach().mean())
    assert_gradients(tqc.policy_optimizer, policy_loss + tuning, [*policy.parameters(), log_alpha])


def test_crossq_normalises_both_halves_of_a_minibatch_together():
    crossq, batch, update = setting("crossq", BOX)
    policy, critics, alpha = copy.deepcopy((crossq.model, crossq.critics, crossq.log_temperature.exp().item()))
    next_actions, next_log_probs = sampled(policy, batch.next_inputs.flat, noises()[0])
    halves = [torch.cat([batch.inputs.flat, batch.actions], 1), torch.cat([batch.next_inputs.flat, next_actions], 1)]

    def values(member):
        x = torch.cat(halves).detach()
        for layer in (*member[0], member[1]):
            if isinstance(layer, BatchNorm):
                x = (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt() * layer.weight + layer.bias
            else:
                x = layer(x)
        return x[:, 0]

    now, later = torch.stack([values(member) for member in critics.body]).split(N, 1)
    targets = batch.rewards + batch.discounts * (later.amin(0) - alpha * next_log_probs)
    assert "policy_loss" not in update(1)
    loss = ((now - targets.detach()).square() * batch.weights).mean()
    assert_gradients(crossq.critic_optimizer, loss, critics.parameters())
    assert "policy_loss" in update(3)


def test_batch_renormalisation_gives_the_running_statistics_outputs_within_its_limits():
    torch.manual_seed(0)
    layer, x = BatchNorm(3, momentum=0, renorm_after=1), 1 + torch.randn(50, 3) * torch.tensor([1, 2, 30])
    torch.testing.assert_close(layer(x).mean(0), torch.zeros(3))
    outputs = layer(x)
    torch.testing.assert_close(outputs[:, :2], x[:, :2], atol=1e-4, rtol=1e-4)
    assert outputs[:, 2].std(correction=0).item() == pytest.approx(3)


def test_redq_draws_the_critics_of_its_targets_and_follows_their_mean():
    sac, batch, update = setting("sac", BOX, critics=5, sampled_critics=2, policy_value="mean", temperature=0.5)
    policy, critics, target = copy.deepcopy((sac.model, sac.critics, sac.target_critics.network))
    torch.manual_seed(1)
    next_noise, chosen, noise = torch.randn(N, 2), torch.rand(5).argsort()[:2], torch.randn(N, 2)
    next_actions, next_log_probs = sampled(policy, batch.next_inputs.flat, next_noise)
    following = each_critic(target, batch.next_inputs.flat, next_actions, 5)[chosen, :, 0].amin(0)
    targets = batch.rewards + batch.discounts * (following - 0.5 * next_log_probs)
    errors = each_critic(critics, batch.inputs.flat, batch.actions, 5)[..., 0] - targets
    actions, log_probs = sampled(policy, batch.inputs.flat, noise)

    torch.testing.assert_close(update(1)["td_errors"], errors.abs().mean(0))
    loss = 0.5 * log_probs.mean() - each_critic(critics, batch.inputs.flat, actions, 5).mean()
    assert_gradients(sac.policy_optimizer, loss, policy.parameters())


def test_droq_has_dropout_in_its_critics_and_targets_but_not_under_its_policy():
    sac, batch, _ = setting("sac", BOX, dropout=0.5)
    for values, is_random in ((sac.critics, True), (sac.target_critics, True), (sac.critics.evaluate, False)):
        assert torch.equal(*(values(batch.inputs, batch.actions) for _ in range(2))) != is_random


def test_cqls_penalty_for_discrete_actions_counts_the_legal_ones():
    cql, batch, update = setting("cql", MASKED, penalty_weight=3, layer_norm=False)
    policy, critics, target = copy.deepcopy((cql.model, cql.critics, cql.target_critics.network))
    choice = Categorical(logits=plain(policy, batch.next_inputs.flat).masked_fill(~batch.next_inputs.mask, -1e9))
    following = (choice.probs * torch.minimum(*(plain(target, batch.next_inputs.flat, i) for i in (0, 1)))).sum(1)
    every = torch.stack([plain(critics, batch.inputs.flat, i) for i in (0, 1)])
    values = every[:, range(N), batch.actions]
    errors = values - batch.rewards - batch.discounts * following.detach()
    losses = 0.5 * errors.square() + 3 * ((every.exp() * batch.inputs.mask).sum(2).log() - values)
    update(1)
    assert_gradients(cql.critic_optimizer, (losses * batch.weights).mean(), critics.parameters())


def test_cqls_estimate_for_box_actions_is_near_the_integral():
    cql, batch, _ = setting("cql", BOX, action_samples=256, lr=1e-4, updates_per_step=0.02, layer_norm=False)
    side = torch.linspace(-0.99, 0.99, 100)
    grid = torch.cartesian_prod(side, side)
    exact = [
        each_critic(cql.critics, row.expand(len(grid), 1), grid)[..., 0].exp().mean(1) for row in batch.inputs.flat
    ]
    found = cql.soft_maximum(batch, cql.model(batch.inputs), cql.model(batch.next_inputs))
    torch.testing.assert_close(found, torch.stack(exact, 1).log() + math.log(4), atol=0.15, rtol=0)


def test_td3_bc():
    td3, batch, update = setting("td3_bc", BOX, layer_norm=False)
    policy, critics = copy.deepcopy((td3.model, td3.critics))
    actions = plain(policy, batch.inputs.flat).tanh()
    values = each_critic(critics, batch.inputs.flat, actions)[0]
    loss = -2.5 / values.abs().mean().item() * values.mean() + torch.nn.functional.mse_loss(actions, batch.actions)
    update(2)
    assert_gradients(td3.policy_optimizer, loss, policy.parameters())


PLAIN = {"double": False, "duelling": False, "layer_norm": False}


def test_dqn_with_quantiles():
    dqn, batch, update = setting("dqn", MASKED, quantiles=4, **PLAIN)
    online, target = copy.deepcopy((dqn.model, dqn.target.network))
    following = plain(target, batch.next_inputs.flat).view(N, 3, 4)
    best = following.mean(2).masked_fill(~batch.next_inputs.mask, -math.inf).argmax(1)
    targets = batch.rewards[:, None] + batch.discounts[:, None] * following[range(N), best]
    quantiles = plain(online, batch.inputs.flat).view(N, 3, 4)[range(N), batch.actions]
    loss = sum(weight * pinball(*pair) for weight, *pair in zip(batch.weights, quantiles, targets, strict=True)) / N
    update(1)
    assert_gradients(dqn.optimizer, loss, online.parameters())


def test_noisy_layers_have_factorised_noise_in_the_learner_and_in_actors():
    dqn, batch, _ = setting("dqn", MASKED, noisy=True, **PLAIN)
    model, x = dqn.model, batch.inputs.flat
    torch.manual_seed(2)
    for depth, layer in enumerate(model.policy):
        normals = torch.randn(sum(layer.weight.shape))
        outer, inner = (normals.sign() * normals.abs().sqrt()).split(list(layer.weight.shape))
        weight = layer.weight + model.weight_deviations[2 * depth] * torch.outer(outer, inner)
        x = (x.relu() if depth else x) @ weight.T + layer.bias + model.weight_deviations[2 * depth + 1] * outer
    torch.manual_seed(2)
    torch.testing.assert_close(model(batch.inputs).values, x)
    assert model.weight_deviations[2].std() > 0  # They start equal, and have been learned.

    arrays = {name: own.numpy() for name, own in model.state_dict().items()}
    drawn = noisy_arrays(arrays, np.random.default_rng(0))
    noise = (drawn["policy.1.weight"] - arrays["policy.1.weight"]) / arrays["weight_deviations.2"]
    singular = np.linalg.svd(noise, compute_uv=False)
    assert singular[0] > 10 > 1000 * singular[1]


@pytest.mark.parametrize("teacher", [small_job(MASKED, algorithm={"lr": 0.01}), replay_job("dqn", MASKED)])
def test_qdagger_and_distillation_follow_the_policy_that_load_policy_gives(teacher):
    train(teacher, "teacher")
    policy, is_greedy = trouper.load_policy("teacher"), teacher["algorithm"].get("name") == "dqn"
    dqn, batch, update = setting("dqn", MASKED, teacher="teacher", teacher_temperature=2, **PLAIN)
    legal = batch.inputs.mask
    batch.observations["mask"] = legal
    rows = list(zip(batch.observations["obs"].numpy(), legal.numpy(), strict=True))
    if is_greedy:
        wanted = (
            torch.tensor(np.array([policy.q_values(obs) / 2 for obs, _ in rows])).masked_fill(~legal, -1e9).softmax(1)
        )
    else:
        wanted = torch.tensor(np.array([policy.probabilities(*row) for row in rows])).float()

    def divergence(wanted, logits):
        log_probs = logits.masked_fill(~legal, -1e9).log_softmax(1)
        return (wanted.xlogy(wanted) - wanted * log_probs).sum(1).detach()

    expected = divergence(wanted, plain(dqn.model, batch.inputs.flat) / 2)
    torch.testing.assert_close(update(1)["teacher_kl"], (expected * batch.weights).mean())

    student, batch, update = setting("distill", MASKED, teacher="teacher")
    batch.observations["mask"] = legal
    wanted = torch.eye(3)[wanted.argmax(1)] if is_greedy else wanted
    expected = divergence(wanted, plain(student.model, batch.inputs.flat))
    torch.testing.assert_close(update(1)["td_errors"], expected)
