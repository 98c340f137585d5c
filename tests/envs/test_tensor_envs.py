from pathlib import Path

import gymnasium
import numpy as np
import pytest
import tensor_envs
import torch
from rig import (
    MODES,
    TENSOR_CARTPOLE,
    TENSOR_PENDULUM,
    Rig,
    command,
    replay_job,
    rows,
    small_job,
    tensor,
    train,
    write_job,
)

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.api.training import check
from trouper.batches.trajectories import Trajectories
from trouper.devices.base import Device
from trouper.envs.tensor.classic import maker
from trouper.networks.policies import acting_policy
from trouper.spec.draft import Draft


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"sutton_barto_reward": True, "max_episode_steps": 12}),
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"g": 3.0, "max_episode_steps": 30}),
    ],
)
def test_a_built_in_env_matches_gymnasiums_step_for_step(name, kwargs):
    torch.manual_seed(0)
    ours, theirs = maker(name)(4, **kwargs), [gymnasium.make(name, **kwargs) for _ in range(4)]
    assert (ours.single_observation_space, ours.single_action_space) == (
        theirs[0].observation_space,
        theirs[0].action_space,
    )
    ours.reset()
    ours.single_action_space.seed(0)
    ended, endings = [True] * 4, 0
    for _ in range(420):
        for i in np.flatnonzero(ended):
            theirs[i].reset(seed=0)
            theirs[i].unwrapped.state = ours.state[:, i].numpy().copy()
        actions = np.array([ours.single_action_space.sample() for _ in theirs])
        observations, rewards, terminated, truncated, info = ours.step(torch.tensor(actions))
        expected = list(zip(*(env.step(action) for env, action in zip(theirs, actions, strict=True)), strict=True))
        np.testing.assert_allclose(info["final_obs"], expected[0], atol=1e-6)
        np.testing.assert_allclose(rewards, expected[1], atol=1e-6)
        assert (tuple(terminated.tolist()), tuple(truncated.tolist())) == (expected[2], expected[3])
        ended = (terminated | truncated).numpy()
        assert ((observations == info["final_obs"]).all(1).numpy() != ended).all()
        endings += ended.sum()
    assert endings >= 8


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_built_in_env_starts_where_gymnasiums_does(name):
    torch.manual_seed(0)
    env = gymnasium.make(name)
    ours, theirs = maker(name)(2000).reset()[0].numpy(), np.array([env.reset(seed=i)[0] for i in range(2000)])
    found, expected = (np.quantile(starts, [0, 0.1, 0.3, 0.7, 0.9, 1], axis=0) for starts in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=0.12 * np.abs(expected).max())


@pytest.mark.parametrize(("mode", "finals"), [*((mode, True) for mode in MODES), ("SAME_STEP", False)])
def test_only_real_steps_count_and_a_cut_leads_to_its_final_observation_or_else_the_last(mode, finals):
    rig = Rig(small_job(tensor("Counter", mode=mode, finals=finals), shards=2, envs=2, length=7))
    for _ in range(3):
        fragments = rig.collect()
        batch = Trajectories.join([Trajectories.of(fragment, Device()) for fragment in fragments])
        counts = batch.observations["obs"]
        before, after = counts[:-1][batch.valid], batch.following(counts, batch.final_observations["obs"])[batch.valid]
        assert set(before.flatten().tolist()) == {0, 1, 2}
        assert torch.equal(after, before + 1 if finals else (before + 1).clamp(max=2))
        assert sum(fragment.steps for fragment in fragments) == len(before)
        assert {*fragments[0].episodes.returns, *fragments[0].episodes.lengths} == {3}


@pytest.mark.parametrize(
    ("finals", "ending", "value"), [(True, "truncated", 5), (False, "truncated", 5), (False, "terminated", 1)]
)
def test_a_time_out_bootstraps_with_or_without_a_final_observation(finals, ending, value):
    env = tensor("Counter", constant=True, finals=finals, ending=ending, length=5 if value > 1 else 1)
    train(small_job(env, 1, 16, steps=8000, algorithm={"gamma": 0.8, "epochs": 2, "minibatches": 1}))
    assert trouper.load_policy("run").value([0]) == pytest.approx(value, rel=0.03)


def test_many_episodes_are_counted_and_info_is_averaged():
    job = small_job(tensor("Counter", mode="NEXT_STEP"), 1, 200, 8, steps=1, tracking={"info": "count"})
    assert train(job).episodes == 400
    (row,) = rows("run")
    assert (row["env_steps"], row["episode_return"], row["info/count"], row["final_info/count"]) == (1200, 3, 2, 3)


def test_rewards_are_clipped_and_running_returns_kept_as_in_any_shard():
    keys = {"algorithm": {"gamma": 0.5}, "normalize": {"rewards": True, "reward_clip": 0.5}}
    rig = Rig(small_job(tensor("Counter"), 1, 2, 2, **keys))
    fragments = [rig.collect()[0] for _ in range(3)]
    assert np.concatenate([f.running_returns[:, 0] for f in fragments]).tolist() == [0.5, 0.75, 0.875] * 2
    assert fragments[1].episodes.returns.tolist() == [3, 3]


@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize("env", [TENSOR_CARTPOLE, TENSOR_PENDULUM, tensor("Arcade", nested=True), tensor("lab")])
def test_the_learners_probabilities_are_the_shards_and_no_action_is_illegal(env, memory):
    algorithm = {"epochs": 1, "minibatches": 1, "lr": 0.02}
    rig = Rig(small_job(env, 1, 8, 12, algorithm=algorithm, network={"memory": memory}))
    for _ in range(3):
        assert (fragments := rig.collect())[0].rewards.min() > -50
        assert abs(rig.learn(fragments)["kl"]) < 1e-6


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        *((name, TENSOR_PENDULUM) for name in ("ppo", "sac", "td3")),
        *((name, tensor("Arcade")) for name in ("ppo", "sac", "dqn")),
        ("ppo", tensor("Arcade", nested=True)),
    ],
)
def test_actions_are_drawn_as_the_numpy_heads_draw_them(algorithm, env):
    rig = Rig(small_job(env, 1, 4000, 1, steps=1e5, algorithm=algorithm, network={"hidden": [8], "encoder": "flat"}))
    arrays, generator = rig.learner.weights().unpack(), np.random.default_rng(0)
    changes = {"epsilon": 0.3, "action_noise": 0.2, "log_std": -1, "policy.1.bias": generator.normal(size=9)}
    for name in changes.keys() & arrays.keys():
        arrays[name][...] = np.resize(changes[name], arrays[name].shape)
    weights = type(rig.learner.weights()).pack(0, arrays)
    fragment, policy = rig.actor.collect(0, 0, weights), acting_policy(rig.plan.setup.model_config, weights)
    scores, _ = policy.step({name: rows[0] for name, rows in fragment.observations.items()}, fragment.memory)
    expected = policy.head().sample(scores, policy.head().noise(generator, 4000))
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(fragment.actions[0], 0), statistic(expected, 0), atol=0.05)


@pytest.mark.parametrize("env", [TENSOR_PENDULUM, tensor("Arcade"), tensor("lab"), tensor("vector")])
def test_a_resume_equals_the_straight_run_from_a_state_or_by_replay(env):
    job = small_job(env, length=7, network={"memory": "gru"}, algorithm={"epochs": 1}, normalize={"rewards": True})
    train(job, steps=100)
    resumed = trouper.resume("run", overrides={"steps": 256}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "straight").weights_sha256, True)


def test_an_env_without_a_state_restarts_once_it_has_too_much_to_replay(monkeypatch):
    monkeypatch.setattr("trouper.rollout.tensor_shard.MOST_STEPS", 16)
    train(small_job(tensor("lab"), 1), steps=48)
    resumed = trouper.resume("run", overrides={"steps": 96}, progress=False)
    assert "no state_dict" in resumed.inexact_reasons[0]
    assert rows("run")[-1]["episode_length"] == 10


def test_a_state_that_leaves_something_out_is_passed_over(caplog):
    train(job := small_job(tensor("Forgetful", length=5)), steps=32)
    assert "leaves something out" in caplog.text
    resumed = trouper.resume("run", overrides={"steps": 256}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "straight").weights_sha256, True)


def test_a_vector_env_that_does_not_say_how_it_resets_is_warned_of(caplog):
    check(small_job(tensor("vector")))
    assert not caplog.records
    check(small_job(tensor("undeclared")))
    assert "declare NEXT_STEP" in caplog.text


def test_a_failed_evaluation_loses_no_training():
    with pytest.raises(trouper.RunError, match=r"(?s)no room.*evaluation=false"):
        train(small_job(tensor("too_large_to_evaluate"), evaluation={"episodes": 1}))
    resumed = trouper.resume("run", overrides={"evaluation": False}, progress=False)
    assert (resumed.status, resumed.env_steps) == ("succeeded", 256)
    assert not [event for event in rows("run", "events") if event["event"] == "resumed"]


def test_an_action_clip_carries_over_to_a_groups_env_and_to_one_that_is_evaluated():
    train(small_job({**TENSOR_PENDULUM, "action_clip": 0.1}, [{}, {"env": "Pendulum-v1"}], steps=32))
    assert evaluate_run("run", ["env=Pendulum-v1", "evaluation.episodes=1"]).mean_length == 200


def test_each_shard_env_and_seed_has_its_own_starts():
    jobs = [small_job(TENSOR_PENDULUM, 3, 4, seed=seed) for seed in (0, 1)]
    assert len({x for job in jobs for f in Rig(job).collect() for x in f.observations["obs"][0, :, 2]}) == 24


def test_an_isaac_lab_env_is_built_once_a_process_hides_its_critic_group_and_has_its_log_recorded(monkeypatch):
    monkeypatch.setattr(tensor_envs.Lab, "built", 0)
    job = {"env": tensor("lab", only_once=True), "rollout": {"envs_per_shard": 64, "length": 10}, "steps": 16_000}
    train({**job, "evaluation": {"episodes": 70}, "algorithm": {"epochs": 3, "lr": 3e-3}, "resources": {"actors": 0}})
    first, last = rows("run")[0], rows("run")[-1]
    assert last["eval_return"] > 0.4 * first["episode_return"]
    assert last["info/log.Episode_Termination/time_out"] == 64
    assert -0.6 < -last["info/log.Episode_Reward/distance"] < 0
    assert trouper.load_policy("run").act({"policy": [0.9, -0.9]}) @ [-1, 1] > 1
    monkeypatch.setattr(tensor_envs.Lab, "built", 0)
    assert evaluate_run("run").mean_return == pytest.approx(last["eval_return"], rel=0.5)


def test_tensor_envs_get_one_shard_and_fewer_checkpoints_by_default():
    job = Draft.from_text(check({"env": TENSOR_CARTPOLE, "rollout": {"envs_per_shard": 512}}), "").job()
    assert (job.rollout.sizes, job.checkpoint.every_steps) == ((512,), 100 * 512 * 64)
    assert Draft.from_text(check({"env": TENSOR_CARTPOLE}), "").job().rollout.sizes == (32,)


@pytest.mark.parametrize(
    ("bad", "named"), [("reward", "reward"), ("observation", "observation"), ("final", "final observation")]
)
def test_a_nan_names_its_env_and_step(bad, named):
    with pytest.raises(trouper.RunError, match=f"Counter, shard 0, step 12: env 1: {named} is non-finite"):
        train(small_job(tensor("Counter", bad=bad, bad_at=12)))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (tensor("broken", fault="arrays"), "must be a torch tensor"),
        (tensor("broken", fault="shape"), r"shape \(2, 2\), but its space declares \(2, 1\)"),
        (tensor("broken", fault="rewards"), "rewards as a tensor"),
        (tensor("broken", fault="four"), "step.. must return"),
        (tensor("broken", fault="finals"), "declares final_obs"),
        (tensor("broken", fault="dtype"), "declares uint8"),
        (tensor("broken", fault="space"), "has no single_action_space"),
        ({"factory": "tensor_envs:Lab", "kwargs": {"num_envs": 2}}, "env.batched: true"),
        ({"factory": "tensor_envs:Lab"}, "takes num_envs; set env.batched: true"),
        ({"source": "tensor", "id": "Cartpole"}, "did you mean CartPole-v1"),
        ({**TENSOR_CARTPOLE, "wrappers": "ClipReward"}, "can't wrap a tensor env"),
    ],
)
def test_a_broken_protocol_refuses_the_job(env, message):
    with pytest.raises(trouper.JobError, match=message):
        train(small_job(env))


def test_groups_of_other_envs_and_sizes_fill_replay_shards_and_the_resolved_job_repeats_the_run():
    short = {**TENSOR_PENDULUM, "kwargs": {"max_episode_steps": 5}}
    job = replay_job("sac", "Pendulum-v1", shards=[{"count": 2}, {"envs": 5, "env": short}], replay={"shards": 2})
    result = train(job, steps=144)
    assert (rows("run")[0]["env_steps"], rows("run")[-1]["replay_size"], result.episodes) == (72, 144, 15)
    assert train("run/job.yaml", "again").weights_sha256 == result.weights_sha256
    assert evaluate_run("run").mean_length == 200


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{}, {"env": "Acrobot-v1"}], "can't serve both Acrobot-v1 and CartPole-v1: their actions"),
        ([{"device": "cuda"}], r"set rollout\.shards\.0\.device=cpu"),
        ([{"cuont": 2}], r"unknown key 'rollout.shards\[0\].cuont'; did you mean rollout.shards\[0\].count"),
        ([{"envs": 0}], r"rollout.shards\[0\].envs must be at least 1"),
        ([{"env": {"id": "X", "sourse": 1}}], r"did you mean rollout.shards\[0\].env.source"),
        ([], "from 1 to 4096 shards"),
        ([4], "must be a section"),
    ],
)
def test_a_bad_group_is_refused(groups, message):
    with pytest.raises(trouper.JobError, match=message):
        train(small_job("CartPole-v1", groups))


@pytest.mark.long
def test_a_groups_key_can_be_overridden_and_a_built_in_env_filmed():
    job = write_job(small_job(TENSOR_CARTPOLE, [{"device": "cuda"}, {"env": "CartPole-v1"}], steps=32))
    words = ["rollout.shards.0.device=cpu", "rollout.shards.1.env.native=false"]
    trouper.train(job, "run", overrides=words, progress=False)
    assert command("eval", "run", "--video", "run.mp4").returncode == 0


def test_first_episodes_are_staggered_for_training_and_the_short_ones_are_not_logged():
    staggered, together = (Rig(small_job(tensor("AgingLab", staggered=on), 1, 64, 20)).collect()[0] for on in (1, 0))
    assert together.truncated.any(1).sum() == 2
    assert staggered.truncated.any(1).all()
    assert 64 < staggered.episodes.count < 80
    assert set(staggered.episodes.lengths) == {10}
    job = small_job(tensor("AgingLab", each=True), 1, 4, steps=128, evaluation={"episodes": 4})
    train(job, steps=64)
    resumed = trouper.resume("run", overrides={"steps": 128}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "whole").weights_sha256, True)
    assert rows("run")[-1]["eval_length"] == 10


def test_the_runner_of_a_job_on_ray_never_builds_its_simulator():
    from trouper.spec.draft import Draft
    from trouper.training.plan import make_plan

    plan = make_plan(Draft.of(small_job(tensor("AgingLab"), resources={"actors": 1})).job(), None, "elsewhere")
    (builder,) = Path("builders").read_text().split()
    assert not Path("/proc", builder).exists()
    assert (plan.sources.own.own_process, plan.job.network.critic_only) == (True, ("critic",))
