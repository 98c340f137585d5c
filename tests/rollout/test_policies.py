"""Who shares, learns, is frozen or is scripted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from rig import KUHN, PONG, SPREAD, TICTACTOE, Rig, command, game, rows, small_job, timeless_rows, train

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.api.export import export
from trouper.api.training import check
from trouper.spec.draft import Draft
from trouper.storage.run_folder import RunFolder

CROWD, MPE = game("Crowd"), {"source": "pettingzoo", "id": "mpe/simple_speaker_listener-v4"}


@pytest.mark.parametrize(
    ("env", "policies", "expected"),
    [
        (CROWD, {}, {"runner": ("runner_0", "runner_1"), "pilot": ("pilot",)}),
        (CROWD, "separate", {name: (name,) for name in ("runner_0", "runner_1", "pilot")}),
        (CROWD, {"first": "*_0"}, {"first": ("runner_0",), "runner_1": ("runner_1",), "pilot": ("pilot",)}),
        (MPE, {}, {"speaker_0": ("speaker_0",), "listener_0": ("listener_0",)}),
        (PONG, "shared", {"shared": ("left", "right")}),
    ],
)
def test_the_resolved_job_names_each_policys_agents(env, policies, expected):
    resolved = Draft.from_text(check({"env": env, "policies": policies}), "").job()
    assert {name: policy.agents for name, policy in resolved.policies.items()} == expected


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_each_policy_learns_its_own_best_action_and_loads_by_its_name_or_an_agents(algorithm):
    train(small_job(CROWD, 1, 16, steps=3000, algorithm={"name": algorithm, "lr": 0.01}, evaluation={"episodes": 2}))
    assert [trouper.load_policy("run", name).act(1) for name in ("runner", "runner_1")] == [3, 3]
    assert trouper.load_policy("run", "pilot").act([1, 1]) > 3.5
    last = rows("run")[-1]
    assert (last["eval_runner/return"], last["episode_length"]) == (9, 4)
    assert {"pilot/entropy", "runner/entropy", "pilot/return"} <= last.keys()
    with pytest.raises(trouper.JobError, match="several policies; name one of runner, pilot"):
        trouper.load_policy("run")


@pytest.mark.long
def test_a_central_critic_fits_what_an_agents_own_cannot_and_the_policy_does_without_it():
    for algorithm in ("ppo", "mappo"):
        train(small_job(game("Secret"), 1, 32, 4, steps=2000, algorithm=algorithm, policies="separate"), algorithm)
    assert rows("ppo")[-1]["x/explained_variance"] < 0.1 < 0.9 < rows("mappo")[-1]["x/explained_variance"]
    assert export(trouper.load_policy("mappo", "x"), "x.onnx")[:-1] == ["input obs: tensor(float) ['batch', 1]"]
    with pytest.raises(ValueError, match="critic is central"):
        trouper.load_policy("mappo", "x").value([0])


def test_a_central_critic_sees_the_envs_state_where_there_is_one():
    (play,) = Rig(small_job(game("Crowd", with_state=True), 1, 1, 3, algorithm="mappo")).collect()
    fragment = play.fragments["main", "pilot"]
    assert fragment.observations["state"][:-1][fragment.valid].tolist() == [[1, 7], [2, 7]]


def test_a_frozen_policy_plays_unchanged_and_a_resume_needs_its_origin_no_more():
    train(small_job(TICTACTOE, network={"hidden": [7], "memory": "gru"}), "first")
    job = small_job(TICTACTOE, policies={"player_2": {"frozen": "first"}})
    straight, _ = train(job, "straight"), train(job, steps=128)
    original = RunFolder("first").checkpoints.policy(None).named(None).weights.sha256()
    shutil.rmtree("first")
    assert trouper.resume("run", overrides={"steps": 256}, progress=False).weights_sha256 == straight.weights_sha256
    assert RunFolder("run").checkpoints.policy(None).named("player_2").weights.sha256() == original
    assert evaluate_run("run").details.keys() == {"player_1/return", "player_2/return"}


def test_a_script_is_given_what_it_asks_for_and_is_beaten():
    policies = {"player_2": {"scripted": "game_envs:last_legal"}}
    train(small_job(TICTACTOE, 1, 16, steps=2500, policies=policies, algorithm={"lr": 0.01}))
    assert evaluate_run("run").mean_return == 1


def test_a_warm_start_gives_each_policy_what_played_its_agent():
    train(small_job(CROWD), "first")
    train(small_job(CROWD, steps=1, policies="separate", algorithm={"lr": 0}, network={"init_from": "first"}))
    for run, name in (("run", "runner_1"), ("run", "runner_0")):
        found, expected = (trouper.load_policy(*which).probabilities(2) for which in ((run, name), ("first", "runner")))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("env", [game("Relay", vary=True), CROWD, KUHN, {**PONG, "kwargs": {"points": 1}}, SPREAD])
def test_a_resume_equals_the_straight_run(env):
    keys = {"algorithm": {"name": "mappo", "epochs": 1}, "network": {"memory": "gru"}, "normalize": {"rewards": True}}
    job = small_job(env, length=7, evaluation=False, rollout={"lag": 1}, **keys)
    train(job, steps=140)
    resumed = trouper.resume("run", overrides={"steps": 256}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "straight").weights_sha256, True)
    assert timeless_rows("run") == timeless_rows("straight")


def test_games_that_cannot_be_replayed_restart_and_their_open_moves_are_dropped(monkeypatch):
    monkeypatch.setattr("trouper.envs.action_log.MOST_STEPS", 2)
    train(small_job(game("Relay"), 1, 2, 4, steps=8))
    resumed = trouper.resume("run", overrides={"steps": 64}, progress=False)
    assert "too long to replay" in resumed.inexact_reasons[0]
    assert (resumed.episodes, rows("run")[-1]["episode_length"], resumed.mean_return) == (8, 7, 38.5)


def test_two_learners_match_one():
    job = small_job(CROWD, 2, 8, algorithm={"epochs": 1})
    one, team = Rig(job), Rig({**job, "resources": {"actors": 0, "learners": 2}})
    assert team.learn(plays := one.collect()) == pytest.approx(one.learn(plays), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(team.learner.weights().unpack(), one.learner.weights().unpack(), atol=1e-5, rtol=0)


@pytest.mark.long
def test_pong_is_filmed_and_scored_by_the_command():
    train(
        small_job(
            {**PONG, "kwargs": {"points": 1, "pixels": True}}, steps=32, policies={"right": {"scripted": "tracker"}}
        )
    )
    done = command("eval", "run", "--video", "pong.mp4", "--json")
    assert (done.returncode, Path("pong.mp4").exists()) == (0, True), done.stderr
    assert json.loads(done.stdout)["right/return"] > 0.5


def test_a_bad_value_names_its_env_agent_and_step():
    with pytest.raises(trouper.RunError, match="shard 0, step 3: env 0: pilot's reward is non-finite"):
        train(small_job(game("Crowd", fault="reward")))


@pytest.mark.parametrize(
    ("env", "agent", "action", "message"),
    [(CROWD, "runner_0", 0, "outside its action space"), (TICTACTOE, "player_2", 4, "action_mask forbids")],
)
def test_a_script_that_acts_illegally_fails_the_run(env, agent, action, message):
    with pytest.raises(trouper.RunError, match=f"always gave {action} for {agent}.*{message}"):
        train(small_job(env, policies={agent: {"scripted": "game_envs:always", "kwargs": {"action": action}}}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"policies": {"piolt": {}}}, "no agent is named 'piolt'; did you mean pilot"),
        ({"policies": {"a": "runner_*", "b": "runner_1"}}, "runner_1 is under both"),
        ({"policies": "shared"}, "different spaces"),
        ({"policies": {"all": {"agents": "*", "scripted": "random"}}}, "nothing would learn"),
        ({"policies": {"pilot": {"scriptd": "random"}}}, "did you mean policies.pilot.scripted"),
        ({"policies": {"pilot": {"scripted": "game_envs:allways"}}}, "did you mean always"),
        ({"policies": {"pilot": {"frozen": "nowhere"}}}, "policies.pilot.frozen: "),
        ({"policies": ["pilot"]}, "must be shared, separate"),
        ({"league": {"sides": ["runner_0", "pilot"]}}, "two sides that hold each agent once"),
        ({"env": "CartPole-v1", "league": {}}, "league is for an env with several agents"),
        ({"env": "CartPole-v1", "algorithm": "mappo"}, "central_critic is for an env with several agents"),
        ({"env": {"source": "pettingzoo", "id": "classic/tictactoe"}}, "did you mean classic/tictactoe-v3"),
        ({"env": {"source": "openspiel", "id": "kuhn"}}, "OpenSpiel has no game"),
    ],
)
def test_a_bad_job_is_refused(keys, message):
    with pytest.raises(trouper.JobError, match=message):
        train(small_job(CROWD) | keys)
