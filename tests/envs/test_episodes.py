import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import MODES, Rig, rows, small_job, toy, train

from trouper.api.training import check
from trouper.envs.cartpole import CartPoleBatch
from trouper.envs.serial import SerialBatch
from trouper.errors import JobError
from trouper.rollout.episodes import EpisodeCounter

every_mode = pytest.mark.parametrize("mode", [None, *MODES])


def transitions(fragment):
    observations = fragment.observations["obs"]
    following = observations[1:].copy()
    following[fragment.terminated | fragment.truncated] = fragment.final_observations["obs"]
    return observations[:-1][fragment.valid], following[fragment.valid]


@every_mode
@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_only_real_transitions_are_valid_and_final_observations_are_true(mode, reuse, ending):
    rig = Rig(small_job(toy("Counter", mode, length=2, reuse=reuse, ending=ending), shards=1, length=5))
    for _ in range(4):
        (fragment,) = rig.collect()
        assert set(map(tuple, np.hstack(transitions(fragment)).tolist())) == {(0, 1), (1, 2)}
        assert (fragment.rewards == fragment.valid).all()
        assert fragment.valid.all() == (mode != "NEXT_STEP")


@every_mode
@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_logged_episodes_and_step_counts_are_the_envs_own(mode, algorithm):
    job = small_job(toy("Counter", mode, length=3), length=12, algorithm=algorithm, normalize={"rewards": True})
    train(job)
    assert len(rows("run")) >= 5
    for row in rows("run"):
        assert (row["episode_return"], row["episode_length"]) == (3, 3)
        assert row["env_steps"] == 3 * row["episodes"]


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_an_undeclared_reset_mode_is_told_from_the_first_ending(mode):
    assert train(small_job({**toy("Undeclared"), "batched": True, "kwargs": {"mode": mode}})).mean_return == 3


def test_the_reset_mode_that_atari_declares_holds_for_no_other_env():
    check(small_job("ALE/Pong-v5", shards=1, envs=1))
    assert train(small_job({**toy("Undeclared"), "batched": True, "kwargs": {"mode": "NEXT_STEP"}})).mean_return == 3


def test_an_undeclared_reset_mode_that_cannot_be_told_is_refused():
    env = {**toy("Undeclared"), "batched": True, "kwargs": {"mode": "SAME_STEP", "hide_finals": True}}
    with pytest.raises(JobError, match="autoreset_mode"):
        train(small_job(env))


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_a_round_of_nothing_but_filler_is_not_learned_from(algorithm):
    job = small_job(toy("Counter", "NEXT_STEP", length=1), length=1, steps=12, algorithm=algorithm)
    train(job, **{"checkpoint.every_steps": 1})
    assert [(row["env_steps"], row["episodes"]) for row in rows("run")] == [(4, 4), (8, 8), (12, 12)]


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", toy("Wanderer", "NEXT_STEP")])
def test_four_shards_of_four_envs_are_sixteen_streams(env):
    fragments = Rig(small_job(env, shards=4, envs=4, length=64)).collect()
    assert len({f.observations["obs"][0, i].tobytes() for f in fragments for i in range(4)}) == 16
    assert len({f.actions[:, i].tobytes() for f in fragments for i in range(4)}) == 16


@pytest.mark.parametrize(("native", "kind"), [(True, CartPoleBatch), (False, SerialBatch)])
def test_cartpoles_transitions_obey_its_physics_in_either_form(native, kind):
    rig = Rig(small_job({"id": "CartPole-v1", "native": native}, shards=1, envs=3, length=100))
    assert type(rig.plan.sources.own.open(3, rig.plan.spaces, np.random.default_rng(0), None, 0, 0)) is kind
    (fragment,) = rig.collect()
    reference = gym.make("CartPole-v1").unwrapped
    actions, endings = fragment.actions[fragment.valid], fragment.terminated[fragment.valid]
    assert endings.sum() > 3
    for before, after, action, ended in zip(*transitions(fragment), actions, endings, strict=True):
        reference.reset()
        reference.state = before.astype(float)
        expected, _, terminated, _, _ = reference.step(action)
        np.testing.assert_allclose(after, expected, atol=1e-5)
        assert ended == terminated


@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 3))
def test_the_episode_counter_matches_a_plain_loop(seed, length, envs):
    generator, counter, sums = np.random.default_rng(seed), EpisodeCounter(envs), np.zeros((envs, 2))
    for _ in range(4):
        valid = generator.random((length, envs)) < 0.8
        rewards, ended = generator.integers(-5, 5, valid.shape) * valid, valid & (generator.random(valid.shape) < 0.4)
        expected = []
        for env, t in np.ndindex(envs, length):
            sums[env] += (rewards[t, env], valid[t, env])
            if ended[t, env]:
                expected.append((t, *sums[env]))
                sums[env] = 0
        episodes = counter.add(rewards, valid, ended)
        assert list(zip(episodes.ended_at, episodes.returns, episodes.lengths, strict=True)) == expected


@every_mode
def test_numbers_in_info_become_metrics(mode):
    train(small_job(toy("Counter", mode, length=3), length=12, tracking={"info": True}))
    logged = {name: value for name, value in rows("run")[-1].items() if "info/" in name}
    assert logged == {"info/count": 2, "final_info/count": 3, "info/nested.double": 4, "final_info/nested.double": 6}


def test_only_the_named_info_keys_are_logged_and_a_wrong_name_is_pointed_out(caplog):
    train(small_job(toy("Counter"), tracking={"info": ["nested.double", "cuont"]}))
    assert [name for name in rows("run")[-1] if name.startswith("info/")] == ["info/nested.double"]
    assert "never held a number under: cuont" in caplog.text
