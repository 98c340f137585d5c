"""`trouper eval --record`, read back by Minari itself."""

import json
from pathlib import Path

import minari
import numpy as np
import pytest
from rig import KUHN, MODES, TENSOR_CARTPOLE, command, small_job, task, toy, train

import trouper
from trouper.api.evaluation import evaluate_run


def record(env, episodes=3, name="tests/some-v0", *overrides):
    train(small_job(env, steps=32))
    score = evaluate_run("run", [f"evaluation.episodes={episodes}", *overrides], dataset=name)
    return score, minari.load_dataset(name)


def test_the_command_writes_the_episodes_that_it_scored_and_their_env():
    train(small_job({"id": "Pendulum-v1", "kwargs": {"g": 5.0, "max_episode_steps": 12}}, steps=32))
    done = command("eval", "run", "--episodes", "5", "--record", "pendulum/mine-v0", "--json")
    dataset, policy = minari.load_dataset("pendulum/mine-v0"), trouper.load_policy("run")
    assert (dataset.total_episodes, dataset.total_steps) == (5, 60)
    assert np.mean([own.rewards.sum() for own in dataset]) == pytest.approx(json.loads(done.stdout)["mean_return"])
    env = dataset.recover_environment()
    for episode in dataset:
        env.reset()
        cosine, sine, speed = episode.observations[0]
        env.unwrapped.state = np.array([np.arctan2(sine, cosine), speed], float)
        for t, action in enumerate(episode.actions):
            assert action == pytest.approx(policy.act(episode.observations[t]), abs=1e-5)
            seen, reward, *ending, _ = env.step(action)
            assert [*seen, reward] == pytest.approx([*episode.observations[t + 1], episode.rewards[t]], abs=1e-3)
            assert ending == [episode.terminations[t], episode.truncations[t]]


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_episode_ends_with_its_true_last_observation(mode, ending):
    _, dataset = record(toy("Counter", mode, ending=ending, reuse=True))
    for episode in dataset:
        assert episode.observations[:, 0].tolist() == [0, 1, 2, 3]
        assert episode.terminations.tolist() == [False, False, ending == "terminated"]
        assert episode.truncations.tolist() == [False, False, ending == "truncated"]


def test_an_episode_that_the_evaluation_ends_is_truncated():
    _, dataset = record(toy("Counter", length=50), 1, "cut-v0", "evaluation.max_length=4")
    assert (dataset[0].observations[-1, 0], dataset[0].truncations[-1], dataset[0].terminations[-1]) == (4, True, False)


@pytest.mark.parametrize("env", [TENSOR_CARTPOLE, "FrozenLake-v1", "Blackjack-v1", task("Spot")])
def test_what_is_recorded_lies_in_the_envs_spaces(env):
    score, dataset = record(env)
    assert dataset.total_steps == 3 * score.mean_length
    episode = dataset[0]
    first = tuple(part[0] for part in seen) if isinstance(seen := episode.observations, tuple) else seen[0]
    assert first in dataset.observation_space
    assert episode.actions[0] in dataset.action_space


def test_nothing_is_overwritten_and_a_failure_leaves_nothing():
    record("CartPole-v1")
    with pytest.raises(trouper.JobError, match="exists; give --record another name"):
        evaluate_run("run", dataset="tests/some-v0")
    train(small_job(toy("Counter", length=50), steps=32), "other")
    with pytest.raises(trouper.RunError):
        evaluate_run("other", [f"env={json.dumps(toy('Faulty', fault='raise', at=3))}"], dataset="data/broken")
    assert list(Path("data").iterdir()) == []


def test_several_agents_are_refused():
    train(small_job(KUHN, steps=32))
    with pytest.raises(trouper.JobError, match="has several agents"):
        evaluate_run("run", dataset="kuhn-v0")
