"""FlashSAC's update against its losses written out, and the scale of its returns against known values."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from every_algorithm import PENDULUM
from rig import TENSOR_PENDULUM, Rig, replay_job, train
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from updates import BOX, N, assert_gradients, noises, setting

import trouper
from trouper.api.training import check
from trouper.networks.reward_ranges import ReturnBound
from trouper.spec.draft import Draft
from trouper.training.plan import make_plan

ATOMS = torch.tensor([-5.0 * 2**power for power in range(12, 0, -1)] + list(range(-5, 6)))


def through(layers, x, member=None, normalised=False):
    for depth, layer in enumerate(layers):
        if depth and normalised:
            x = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        weight, bias = (own if member is None else own[member] for own in (layer.weight, layer.bias))
        x = (x.relu() if depth else x) @ weight.T + bias
    return x


def sampled(model, features, noise):
    outputs, squash = through(model.policy, features), TanhTransform(cache_size=1)
    gaussian = Normal(outputs[:, :2], outputs[:, 2:].clamp(-20, 2).exp())
    actions = squash(gaussian.mean + gaussian.stddev * noise)
    return actions, TransformedDistribution(gaussian, squash).log_prob(actions).sum(1)


def distributions(critics, features, actions):
    logits = torch.stack([through(critics.body, torch.cat([features, actions], 1), i, True) for i in (0, 1)])
    weights = logits.exp() / (1 + 10 * ATOMS.abs()) ** 2
    return weights / weights.sum(2, keepdim=True)


def test_the_update():
    flash, batch, update = setting("flashsac", BOX, atoms=11, temperature=0.3, pessimism=0.4)
    policy, critics, target = copy.deepcopy((flash.model, flash.critics, flash.target_critics.network))
    (next_noise, noise), loss = noises(), 0
    next_actions, next_log_probs = sampled(policy, batch.next_inputs.flat, next_noise)
    following = distributions(target, batch.next_inputs.flat, next_actions).detach()
    for row, predicted in enumerate(distributions(critics, batch.inputs.flat, batch.actions).unbind(1)):
        lower = min(following[:, row], key=lambda own: own @ ATOMS)
        for atom, chance in zip(ATOMS, 0.4 * lower + 0.6 * following[:, row].mean(0), strict=True):
            value = batch.rewards[row] + batch.discounts[row] * (atom - 0.3 * next_log_probs[row].item())
            shares = torch.tensor([np.interp(value.item(), ATOMS, own) for own in np.eye(len(ATOMS))]).float()
            loss -= batch.weights[row] * chance * (shares * predicted.log()).sum() / 2 / N
    actions, log_probs = sampled(policy, batch.inputs.flat, noise)
    policy_loss = (0.3 * log_probs - (distributions(critics, batch.inputs.flat, actions) @ ATOMS).mean(0)).mean()

    torch.testing.assert_close(update(2)["value_loss"], loss.detach())
    assert_gradients(flash.critic_optimizer, loss, critics.parameters())
    assert_gradients(flash.policy_optimizer, policy_loss, policy.parameters())
    for layer in list(flash.critics.body)[:-1]:
        torch.testing.assert_close(layer.weight.norm(dim=2), torch.ones(layer.bias.shape))
    assert "policy_loss" not in update(3)


@pytest.mark.parametrize(("length", "is_truncated", "value"), [(10, True, 300), (10, False, 300 * (1 - 0.99**10))])
def test_the_largest_value_becomes_five(length, is_truncated, value):
    returns = torch.tensor([3 * (1 - 0.99**t) / 0.01 for t in range(1, length + 1)] * 2 + [1e9], dtype=torch.float64)
    truncated = torch.tensor(([False] * (length - 1) + [is_truncated]) * 2 + [True])
    (bound := ReturnBound()).update(returns, truncated, returns < 1e9, 0.99)
    assert value / bound.divisor.item() == pytest.approx(5)


def test_a_return_lies_between_the_atoms_around_it():
    flash, _, _ = setting("flashsac", BOX, atoms=11)
    returns = torch.cat([ATOMS, -torch.logspace(-1, 4.3, 200), torch.linspace(0, 5, 17)])
    assert flash.critics.places(returns).tolist() == pytest.approx(np.interp(returns, ATOMS, range(23)), abs=1e-4)


@pytest.mark.parametrize(("rare", "peak"), [(-5, 5), (1000, 1000), (-1000, 10 * 1000**0.001), (-1e9, 1e9 / 4096)])
def test_a_rare_reward_sets_the_scale_and_a_rare_penalty_only_stays_within_the_support(rare, peak):
    returns = torch.tensor([-1.0] * 999 + [0] * 500 + [rare])
    (bound := ReturnBound()).update(returns, returns.isnan(), returns.isfinite(), 0.99)
    assert 5 * bound.divisor.item() == pytest.approx(peak)


def test_a_rare_and_huge_penalty_is_avoided_and_its_value_is_not_clipped():
    Path("cliff.py").write_text(
        "import gymnasium as gym, numpy as np\n"
        "class Cliff(gym.Env):\n"
        "    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))\n"
        "    def reset(self, *, seed=None, options=None):\n"
        "        return np.zeros(1, 'float32'), {}\n"
        "    def step(self, action):\n"
        "        reward = -1000 if action[0] > 0.9 else -abs(action[0] + 0.5)\n"
        "        return np.zeros(1, 'float32'), float(reward), True, False, {}\n"
    )
    keys = {"batch_size": 64, "warmup_steps": 400, "lr": 3e-3}
    train(replay_job("flashsac", {"factory": "cliff:Cliff"}, keys, steps=2500))
    policy = trouper.load_policy("run")
    assert policy.act([0]) == pytest.approx(-0.5, abs=0.15)
    assert policy.q_values([0], [0.97]) < -500


@pytest.mark.parametrize("reward", [-2000, 1e-3])
def test_values_are_right_in_the_envs_units_past_a_short_time_limit(reward):
    Path("steady.py").write_text(
        "import gymnasium as gym\n"
        "def make(reward):\n"
        "    return gym.wrappers.TransformReward(gym.make('Pendulum-v1', max_episode_steps=2), lambda _: reward)\n"
    )
    keys = {"gamma": 0.8, "temperature": 1e-6, "tau": 0.2, "lr": 0.01}
    train(replay_job("flashsac", {"factory": "steady:make", "kwargs": {"reward": reward}}, keys, steps=800))
    assert trouper.load_policy("run").q_values([1, 0, 0], [0]) == pytest.approx(reward / (1 - 0.8), rel=0.03)


def test_its_defaults_and_refusals():
    assert math.isclose(
        train(replay_job("flashsac", PENDULUM, {"lr": 0})).metrics()[-1]["temperature"], 0.01, rel_tol=1e-5
    )
    for job, message in (
        (replay_job("flashsac", "CartPole-v1"), "flashsac needs Box actions"),
        (replay_job("flashsac", PENDULUM, normalize={"rewards": False}), "remove normalize.rewards"),
        (replay_job("flashsac", "PointMaze_UMaze-v3", replay={"hindsight": True}), "not hindsight's; use tqc"),
        ({"env": PENDULUM, "normalize": {"rewards": "bounded"}}, "is for an algorithm with a replay"),
    ):
        with pytest.raises(trouper.JobError, match=message):
            check(job)


def test_a_warm_start_has_the_reward_scale_of_its_own_env_and_algorithm():
    Path("scaled.py").write_text(
        "import gymnasium as gym\n"
        "def make():\n"
        "    return gym.wrappers.TransformReward(gym.make('Pendulum-v1', max_episode_steps=11), lambda r: 1000 * r)\n"
    )
    train(replay_job("flashsac", {"factory": "scaled:make"}, steps=64), "large")
    train(replay_job("sac", PENDULUM, steps=64), "sac")
    train(replay_job("flashsac", PENDULUM, network={"init_from": "large"}, steps=64))
    large, own = (trouper.load_policy(run).saved.weights.array("return_bound.divisor") for run in ("large", "run"))
    assert 500 < large / own < 2000
    after_sac = train(replay_job("flashsac", PENDULUM, {"lr": 0}, network={"init_from": "sac"}, steps=64), "later")
    assert after_sac.metrics()[-1]["temperature"] == pytest.approx(0.01)
    assert "rewards: bounded" in Path("later/job.yaml").read_text()
    assert "rewards: auto" in check(replay_job("sac", PENDULUM, network={"init_from": "large"}))


@pytest.mark.parametrize("env", ["Pendulum-v1", TENSOR_PENDULUM], ids=["gymnasium", "tensor"])
def test_only_the_warm_up_has_correlated_actions(env):
    """Nothing learns here, so the actions stay uniformly random after it."""
    rig = Rig(replay_job("flashsac", env, {"warmup_steps": 4000}, shards=1, envs=40, length=50, steps=10_000))
    for correlation in (0.9, 0.9, 0):
        actions = np.asarray(rig.collect()[0].actions[..., 0])
        assert np.corrcoef(actions[:-1].ravel(), actions[1:].ravel())[0, 1] == pytest.approx(correlation, abs=0.06)


@pytest.mark.parametrize(
    ("env", "steps", "warmup", "correlation"),
    [("Pendulum-v1", 50_000, 3000, 0.9), ("Pendulum-v1", 3100, 1550, 0.9), ("HalfCheetah-v5", 50_000, 10_000, 0)],
)
def test_the_warm_up_follows_the_actions_and_takes_at_most_half_of_a_run(env, steps, warmup, correlation):
    plan = make_plan(Draft.of({"env": env, "algorithm": "flashsac", "steps": steps}).job(), None)
    assert plan.job.algorithm.warmup_steps == warmup
    assert plan.job.algorithm.warmup_correlation(plan.spaces.action) == correlation


@pytest.mark.parametrize(("normalize", "is_taken"), [({}, True), ({"reward_scale": 10}, False)])
def test_a_warm_start_takes_a_temperature_only_for_rewards_of_the_same_scale(normalize, is_taken):
    learned = train(replay_job("sac", PENDULUM, {"lr": 0.01}), "first").metrics()[-1]["temperature"]
    later = train(replay_job("sac", PENDULUM, {"lr": 0}, network={"init_from": "first"}, normalize=normalize, steps=64))
    assert learned < 0.9
    assert (later.metrics()[-1]["temperature"] < 0.9) == is_taken


def test_a_resume_says_so_if_its_checkpoint_lacks_a_learned_number(monkeypatch):
    from trouper.learner.algorithm_state import AlgorithmState

    def without_the_temperature(*args, save=AlgorithmState.save):
        del (state := save(*args))["attributes"]["log_temperature"]
        return state

    with monkeypatch.context() as patch:
        patch.setattr(AlgorithmState, "save", without_the_temperature)
        train(replay_job("flashsac", PENDULUM, steps=64))
    assert "log_temperature" in trouper.resume("run", overrides={"steps": 96}, progress=False).inexact_reasons[0]
