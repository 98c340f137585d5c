"""BC and IQL against known values, and going on from them online."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from recordings import collect, offline_job, write
from rig import replay_job, rows, train
from toy_envs import ANY

import trouper
from trouper.storage.run_folder import RunFolder

START, END = np.float32([0]), np.float32([1])
QUICK = {"lr": {"start": 1e-2, "end": 0}, "batch_size": 128}


def test_bc_learns_the_datasets_frequencies():
    episodes = [(np.array([START, END]), np.array([action]), [0.0], True) for action in [0] * 6 + [1] * 3 + [2]]
    train(offline_job("bc", write("some-v0", ANY, spaces.Discrete(3), episodes), QUICK, steps=400))
    assert trouper.load_policy("run").probabilities(START) == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


def test_a_job_that_plays_no_episode_is_not_diagnosed_for_that():
    episodes = [(np.array([START, END]), np.array([1]), [0.0], True)]
    name = write("some-v0", ANY, spaces.Discrete(3), episodes)
    job = offline_job("bc", name, {"updates_per_step": 0.01}, steps=12_000, rollout={"shards": 1})
    assert train(job).diagnoses == []


def test_bc_copies_actions_at_the_bounds_in_the_envs_units():
    seen = np.float32([[-1], [1], [0], [0]])
    name = write("some-v0", ANY, spaces.Box(10, 30, (1,)), [(seen, np.float32([[10], [30], [25]]), [0.0] * 3, True)])
    train(offline_job("bc", name, QUICK, steps=400))
    assert [trouper.load_policy("run").act(x)[0] for x in seen[:3]] == pytest.approx([10, 30, 25], abs=0.4)


@pytest.mark.parametrize("box", [False, True])
def test_iql_finds_the_expectile_and_weighs_actions_by_their_advantage(box):
    """At the second step, one action pays 1 and the other 0. The expectile of those is the expectile itself."""
    space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)
    choices = np.float32([[[0], [-1]], [[0], [1]]]) if box else np.array([[0, 0], [0, 1]])
    episodes = [(np.array([START, END, END]), actions, [0.0, paid], True) for paid, actions in enumerate(choices)]
    keys = QUICK | {"expectile": 0.8, "advantage_scale": 1, "gamma": 0.5, "tau": 0.1}
    train(offline_job("iql", write("some-v0", ANY, space, episodes), keys, steps=800))
    assert rows("run")[-1]["q_value"] == pytest.approx((0.5 * 0.8 + 0.5) / 2, abs=0.01)
    policy, share = trouper.load_policy("run"), np.e / (1 + np.e)
    assert ((policy.act(END)[0] + 1) / 2 if box else policy.probabilities(END)[1]) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(("first", "then"), [("bc", "sac"), ("iql", "sac"), ("bc", "iql"), ("iql", "iql")])
def test_fine_tuning_starts_from_the_offline_policy(env, first, then):
    train(offline_job(first, collect("some-v0", gym.make(env, max_episode_steps=20), 3), steps=100), "offline")
    still = {"lr": 0, "warmup_steps": 0}
    tuned = train(replay_job(then, env, still, network={"init_from": "offline"}, length=25, steps=100))
    assert tuned.updates
    before, after = (RunFolder(run).checkpoints.policy(None).weights.unpack() for run in ("offline", "run"))
    layers = [name for name in before if name.startswith("policy.")]
    assert layers
    assert all((before[name] == after[name]).all() for name in layers)
