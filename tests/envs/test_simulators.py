"""Atari, EnvPool and wrappers, on the real libraries."""

import sys
from pathlib import Path

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from rig import Rig, command, environment, replay_job, rows, small_job, toy, train

import trouper
from trouper.api.training import check
from trouper.envs import atari
from trouper.replay.shard import ReplayShard

SMALL = {"img_height": 16, "img_width": 16}


@pytest.mark.parametrize(("recipe", "width"), [("ppo-pong", 42), ("impala-pong", 84)])
@pytest.mark.long_after_the_first
def test_the_pong_recipes_run_on_real_frames(recipe, width):
    small = {"rollout": {"shards": 1, "envs_per_shard": 2, "length": 16}, "resources.actors": 0}
    assert train(recipe, steps=64, **small).updates
    (frames,), _ = AtariVectorEnv("pong", 1, img_width=width).reset(seed=0)
    assert trouper.load_policy("run").act(frames) in range(6)


@pytest.mark.parametrize("env", ["ALE/Pong-v5", {"source": "envpool", "id": "Pong-v5"}])
@pytest.mark.long_after_the_first
def test_an_atari_step_takes_under_8_kb_of_replay(env):
    rig = Rig(replay_job("dqn", env, shards=1, envs=1, length=100, replay={"capacity": 300}))
    (plan,) = rig.plan.replay_shards
    shard = ReplayShard(plan)
    for _ in range(4):
        stats, _ = shard.add(None, *rig.collect())
    assert plan.memory / stats.size < 8000


def test_logs_hold_whole_games_true_scores_while_learning_sees_lives_and_clipped_rewards():
    env = {"id": "SpaceInvadersNoFrameskip-v4", "kwargs": {"episodic_life": True, **SMALL}}
    rig = Rig(small_job(env, shards=1, envs=1, length=1500))
    (fragment,) = rig.collect()
    over = fragment.episodes.ended_at[0]
    assert fragment.terminated[: over + 1].sum() == 3
    assert len(fragment.final_observations["obs"]) == fragment.terminated.sum()
    assert set(fragment.rewards.flat) == {0, 1}
    assert fragment.episodes.returns[0] >= 5 * fragment.rewards[: over + 1].sum()  # the cheapest invader's worth
    assert fragment.episodes.lengths[0] == over + 1


def test_an_atari_run_resumes_exactly_across_new_seeds(monkeypatch):
    monkeypatch.setattr(atari, "_STEPS_BETWEEN_SEEDS", 100)
    env = {"id": "ALE/Breakout-v5", "kwargs": {"max_num_frames_per_episode": 300, **SMALL}}
    job = small_job(env, shards=1, length=50, algorithm={"epochs": 1, "minibatches": 1})
    train(job, steps=400)
    result = trouper.resume("run", overrides={"steps": 600}, progress=False)
    assert (result.exact, result.weights_sha256) == (True, train(job, "straight", steps=600).weights_sha256)


def test_raw_atari_screens_are_pointed_out(caplog):
    assert "reward_clip: 1" in check({"env": {"id": "ALE/Pong-v5", "kwargs": {"mode": 1}}})
    assert "raw screens" in caplog.text


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5"])
def test_an_envpool_run_has_distinct_seeds_and_resumes_exactly(name):
    job = small_job({"source": "envpool", "id": name}, length=20)
    firsts = [f.observations["obs"][0] for seed in (0, 1) for f in Rig({**job, "seed": seed}).collect()]
    assert len(np.unique(np.concatenate(firsts), axis=0)) == 8
    train(job, steps=160)
    result = trouper.resume("run", overrides={"steps": 256}, progress=False)
    assert (result.exact, result.weights_sha256) == (True, train(job, "straight").weights_sha256)


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [
        ("ale_py", "ppo-pong", "atari"),
        ("ale_py", "env=PongNoFrameskip-v4", "atari"),
        ("mujoco", "ppo-hopper", "mujoco"),
        ("envpool", "env.id=CartPole-v1 env.source=envpool", "envpool"),
    ],
)
def test_a_missing_extra_is_named_with_its_install_command(module, words, extra):
    Path("sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    done = command("check", *words.split(), env=environment(PYTHONPATH=":".join([".", *sys.path])))
    assert (done.returncode, f'pip install "trouper[{extra}]"' in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "TimeLimit", "kwargs": {"max_episode_steps": 2}},
        {"factory": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 2}},
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 2}},
    ],
)
def test_wrappers_apply_in_order_and_survive_job_yaml(wrapper):
    wrappers = [wrapper, "TimeAwareObservation", {"FrameStackObservation": {"stack_size": 3}}]
    first = train(small_job({"id": "CartPole-v1", "wrappers": wrappers}))
    assert rows("run")[-1]["episode_length"] == 2
    assert trouper.load_policy("run").act(np.zeros((3, 5))) in (0, 1)
    assert train("run/job.yaml", "again").weights_sha256 == first.weights_sha256


def test_a_batched_env_takes_vector_wrappers():
    env = {**toy("Counter", "NEXT_STEP", reward=9), "wrappers": {"ClipReward": {"max_reward": 2}}}
    assert train(small_job(env)).mean_return == 6


@pytest.mark.parametrize(
    ("wrappers", "expected"),
    [
        ("[TimeLimt]", "did you mean TimeLimit?"),
        ("[TimeLimit]", "max_episode_steps"),
        ("[{name: TimeLimit, kwarg: {}}]", "did you mean env.wrappers[0].kwargs?"),
        ("[nowhere:Wrapper]", "no module 'nowhere'"),
        ("[builtins:repr]", "must give an env, not str"),
        ("[7]", "must be text"),
    ],
)
def test_a_bad_wrapper_is_refused(wrappers, expected):
    with pytest.raises(trouper.JobError) as caught:
        check({"env": "CartPole-v1"}, [f"env.wrappers={wrappers}"])
    assert expected in str(caught.value)


def test_envpools_name_for_an_ale_game_is_suggested_with_its_difference():
    with pytest.raises(trouper.JobError, match=r"did you mean Pong-v5.*repeat_action_probability=0\.25"):
        train(small_job({"source": "envpool", "id": "ALE/Pong-v5"}))
