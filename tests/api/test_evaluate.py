"""`trouper.evaluate`, and a policy's batches, action values, module and pickle."""

import pickle
import shutil

import gymnasium as gym
import numpy as np
import pandas
import pytest
import torch
from level_envs import Pair, Walk
from rig import Rig, replay_job, rows, small_job, task, toy, train
from task_envs import Console

import trouper
from trouper.algorithms.ppo import Ppo
from trouper.arrays import mapped


def test_it_scores_a_run_a_result_or_a_policy_alike():
    result = train(small_job("CartPole-v1"))
    score = trouper.evaluate("run")
    assert score == trouper.evaluate(result) == trouper.evaluate(trouper.load_policy(result))
    assert (len(score.returns), score.returns, score.mean_return) == (20, score.lengths, np.mean(score.returns))
    assert trouper.evaluate(result, seed=1).returns != score.returns
    assert max(trouper.evaluate(result, {"kwargs": {"max_episode_steps": 3}}, 5).lengths) == 3
    assert pandas.DataFrame(result.metrics())["env_steps"].tolist() == [row["env_steps"] for row in rows("run")]
    for bad, message in [({"env": "Acrobot-v1"}, "spaces"), ({"episodes": 0}, "episodes")]:
        with pytest.raises(trouper.JobError, match=message):
            trouper.evaluate(result, **bad)


def test_an_env_of_the_callers_plays_only_the_scored_episodes_and_stays_open():
    class Watched(gym.wrappers.RecordEpisodeStatistics):
        is_closed = False

        def close(self):
            self.is_closed = True

    train(small_job(Walk))
    env = Watched(Walk(length=4))
    env.unwrapped.bump(3)
    score = trouper.evaluate("run", env, episodes=5)
    assert (score.returns, score.lengths, score.info["level"]) == (list(env.return_queue), [4] * 5, 3)
    assert not env.is_closed
    env.close()
    assert env.is_closed


def test_it_plays_several_agents_and_needs_no_algorithm():
    class Local(Ppo):
        pass

    train(small_job(Pair, algorithm=Local))
    assert trouper.evaluate("run", Pair(), episodes=2).lengths == [5, 5]


@pytest.mark.parametrize(
    "job",
    [small_job("Pendulum-v1"), replay_job("dqn", "FrozenLake-v1"), replay_job("sac", toy("Strict", actions="uneven"))],
    ids=["ppo", "dqn", "sac"],
)
def test_a_batch_a_module_and_a_pickle_act_as_the_policy_does(job):
    train(job)
    policy = trouper.load_policy("run", seed=0)
    observations = Rig(job).collect()[0].observations["obs"].reshape(18, *policy.saved.spaces.leaves[0].shape)
    wanted = np.array([policy.act(observation) for observation in observations])
    copy = pickle.loads(pickle.dumps(policy))
    shutil.rmtree("run")
    for found in (
        policy.act_batch(observations),
        policy.act_batch(list(observations)),
        copy.act_batch(torch.tensor(observations)),
        policy.module()(torch.tensor(observations)).numpy(),
    ):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_equal(*(own.act_batch(observations, deterministic=False) for own in (policy, copy)))
    if policy.model_config.head.from_replay:
        assert copy.q_values(observations[0], wanted[0]) == copy.q_values(observations[0], copy.act(observations[0]))


def test_a_batch_keeps_a_memory_for_each_row_and_obeys_its_masks():
    train(small_job(task("Console", where="obs"), network={"memory": "gru"}, algorithm={"lr": 0.01}))
    envs = gym.vector.SyncVectorEnv([lambda: Console(where="obs")] * 3)
    batched, listed, *singles = (trouper.load_policy("run") for _ in range(5))
    module, memory, (observations, _) = batched.module(), None, envs.reset(seed=0)
    for step in range(6):
        each = list(gym.vector.utils.iterate(envs.observation_space, observations))
        if step == 3:
            batched.reset([False, True, False]), listed.reset([1]), singles[1].reset()
            memory[1] = 0
        actions = batched.act_batch(observations)
        in_torch, memory = module(mapped(torch.tensor, dict(observations)), memory=memory)
        wanted = [policy.act(own) for policy, own in zip(singles, each, strict=True)]
        for found in (actions, listed.act_batch(each), mapped(np.asarray, in_torch)):
            for own, row in zip(wanted, gym.vector.utils.iterate(envs.action_space, found), strict=True):
                flat = (gym.spaces.flatten(envs.single_action_space, action) for action in (own, row))
                np.testing.assert_allclose(*flat, atol=1e-5)
        observations = envs.step(actions)[0]
    with pytest.raises(ValueError, match="memory for 3 rows, and was given 2"):
        batched.act_batch(each[:2])
    listed.reset(np.array([0, 0, 1])), batched.reset(np.array([0.0, 0.0, 1.0]))
    assert [list(~own._batch_memory.any(1)) for own in (listed, batched)] == [[False, False, True]] * 2
    with pytest.raises(ValueError, match="a flag for each of the 3 rows"):
        batched.reset([3])


def test_a_batch_takes_masks_and_refuses_what_is_no_batch():
    train(small_job("CartPole-v1"))
    policy, observations = trouper.load_policy("run"), np.zeros((2, 4))
    assert policy.act_batch(observations, mask=[[1, 0], [0, 1]]).tolist() == [0, 1]
    for arguments, message in [
        ((observations[0],), "for one, use act"),
        ((np.zeros((2, 5)),), "shape"),
        ((observations, [[1, 0], [0, 0]]), "no action in row 1"),
        ((observations + np.array([[0], [np.nan]]),), "row 1: .*non-finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.act_batch(*arguments)
    with pytest.raises(ValueError, match="use value"):
        policy.q_values(observations[0])


class Bandit(gym.Env):
    """One step, which pays 300 and 200 times the action."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, discrete):
        self.action_space = gym.spaces.Discrete(2, start=1) if discrete else gym.spaces.Box(1, 2, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 300 + 200 * float(np.sum(action)), True, False, {}


@pytest.mark.parametrize(("name", "discrete"), [("dqn", True), ("sac", True), ("sac", False), ("td3", False)])
def test_action_values_are_in_the_envs_own_units(name, discrete):
    algorithm = {"updates_per_step": 1, "lr": 0.01, "warmup_steps": 600, "batch_size": 64}
    normalize = {"rewards": "auto", "reward_scale": 0.5}
    train(replay_job(name, lambda: Bandit(discrete), algorithm, normalize=normalize, steps=1300))
    policy = trouper.load_policy("run")
    found = [policy.q_values([0], action if discrete else [action]) for action in (1, 2)]
    assert found == pytest.approx([500, 700], rel=0.05)
    if discrete:
        assert policy.q_values([0]).tolist() == found
    with pytest.raises(ValueError, match="not in this policy's action space" if discrete else "name one"):
        policy.q_values([0], 0 if discrete else None)
