"""Each update, against the papers' losses written out in plain torch."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from rig import Rig, replay_job
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution
from updates import BOX, MASKED, N, assert_gradients, noises, plain, setting


@pytest.mark.parametrize("env", [BOX, MASKED])
def test_sac(env):
    sac, batch, update = setting("sac", env, critics=3)
    policy, critics, target, log_alpha = copy.deepcopy(
        (sac.model, sac.critics, sac.target_critics.network, sac.log_temperature)
    )
    alpha, (next_noise, noise) = log_alpha.exp().item(), noises()

    def values(network, features, actions):
        if env is BOX:
            return torch.stack([plain(network, torch.cat([features, actions], 1), i)[:, 0] for i in range(3)])
        return torch.stack([plain(network, features, i)[range(N), actions] for i in range(3)])

    def soft(network, features, mask, noise):
        outputs = plain(policy, features)
        if env is BOX:
            gaussian = Normal(outputs[:, :2], outputs[:, 2:].clamp(-20, 2).exp())
            squash = TanhTransform(cache_size=1)
            actions = squash(gaussian.mean + gaussian.stddev * noise)
            entropy = -TransformedDistribution(gaussian, squash).log_prob(actions).sum(1)
            return values(network, features, actions).amin(0) + alpha * entropy, entropy
        choice = Categorical(logits=outputs.masked_fill(~mask, -1e9))
        mean = sum(choice.probs[:, a] * values(network, features, [a] * N).amin(0) for a in range(3))
        return mean + alpha * choice.entropy(), choice.entropy()

    targets = (
        batch.rewards + batch.discounts * soft(target, batch.next_inputs.flat, batch.next_inputs.mask, next_noise)[0]
    )
    errors = values(critics, batch.inputs.flat, batch.actions) - targets.detach()
    worth, entropy = soft(critics, batch.inputs.flat, batch.inputs.mask, noise)
    wanted = -2 if env is BOX else 0.5 * batch.inputs.mask.sum(1).log()

    found = update(1)["td_errors"]
    torch.testing.assert_close(found, errors.abs().mean(0))
    assert_gradients(sac.critic_optimizer, (errors.square() * (batch.weights / N)).sum() / 3, critics.parameters())
    loss = -worth.mean() + log_alpha * (entropy.detach() - wanted).mean()
    assert_gradients(sac.policy_optimizer, loss, [*policy.parameters(), log_alpha])
    for old, online, new in zip(
        *(m.parameters() for m in (target, sac.critics, sac.target_critics.network)), strict=True
    ):
        torch.testing.assert_close(new, old + sac.config.tau * (online - old))


def test_a_fixed_temperature_stays():
    _, _, update = setting("sac", BOX, temperature=0.2)
    assert update(1)["temperature"] == pytest.approx(0.2)


def test_td3():
    td3, batch, update = setting("td3", BOX, target_noise=0.6)
    networks = td3.model, td3.target_policy.network, td3.critics, td3.target_critics.network
    policy, target_policy, critics, target = copy.deepcopy(networks)
    actions = (plain(target_policy, batch.next_inputs.flat).tanh() + (0.6 * noises()[0]).clamp(-0.5, 0.5)).clamp(-1, 1)
    following = torch.minimum(
        *(plain(target, torch.cat([batch.next_inputs.flat, actions], 1), i)[:, 0] for i in (0, 1))
    )
    values = torch.stack([plain(critics, torch.cat([batch.inputs.flat, batch.actions], 1), i)[:, 0] for i in (0, 1)])
    loss = ((values - batch.rewards - batch.discounts * following).square() * (batch.weights / N)).sum() / 2
    worth = plain(critics, torch.cat([batch.inputs.flat, plain(policy, batch.inputs.flat).tanh()], 1), 0)

    update(2)
    assert_gradients(td3.critic_optimizer, loss, critics.parameters())
    assert_gradients(td3.policy_optimizer, -worth.mean(), policy.parameters())
    for number, expected in ((3, [False, False, True, False]), (4, [True] * 4)):
        before = copy.deepcopy(networks)
        update(number)
        assert [
            not torch.equal(next(a.parameters()), next(b.parameters())) for a, b in zip(before, networks, strict=True)
        ] == expected


def test_the_learner_keeps_each_interval():
    rig = Rig(replay_job("td3", BOX, {"policy_delay": 2, "target_interval": 3, "warmup_steps": 8}))
    td3, moves = rig.learner.algorithm, []
    update, target = td3.update, td3.target_critics.network.body[0].weight

    def watched(batch):
        before, metrics = target.clone(), update(batch)
        moves.append(not torch.equal(before, target))
        return metrics

    rig.learner.algorithm = SimpleNamespace(update=watched)
    rig.learn()
    assert moves == [False, False, True] * 8
    assert td3.policy_optimizer.state_dict()["steps"] == 12


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("duelling", [False, True])
def test_dqn(double, duelling):
    dqn, batch, update = setting(
        "dqn", MASKED, double=double, duelling=duelling, layer_norm=False, target_interval=1000
    )
    online, target = copy.deepcopy((dqn.model, dqn.target.network))

    def values(network, features):
        out = plain(network, features)
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True) if duelling else out

    best = (
        values(online if double else target, batch.next_inputs.flat)
        .masked_fill(~batch.next_inputs.mask, -math.inf)
        .argmax(1)
    )
    targets = batch.rewards + batch.discounts * values(target, batch.next_inputs.flat)[range(N), best]
    errors = values(online, batch.inputs.flat)[range(N), batch.actions] - targets

    torch.testing.assert_close(update(1000)["td_errors"], errors.abs())
    assert_gradients(dqn.optimizer, errors.square() @ (batch.weights / N), online.parameters())
    torch.testing.assert_close(dqn.target.network.state_dict(), dqn.model.state_dict())
