"""The promise, on real Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rig import (
    TICTACTOE,
    TROUPER,
    command,
    environment,
    replay_job,
    rows,
    small_job,
    summary,
    task,
    timeless_rows,
    toy,
    train,
    wait_until,
    write_job,
)

import trouper


def started(run):
    return [event for event in rows(run, "events") if event["event"] == "started"]


@pytest.mark.parametrize(("algorithm", "env"), [("ppo", "CartPole-v1"), ("impala", "Pendulum-v1")])
@pytest.mark.long_after_the_first
def test_any_number_of_actors_gives_the_same_weights_and_rows(algorithm, env):
    job = small_job(env, shards=3, envs=5, length=37, steps=8000, algorithm=algorithm, evaluation={"every_steps": 4000})
    settings = os.environ.get("RAY_AUTH_TOKEN"), signal.getsignal(signal.SIGTERM)
    expected = train(job, "0").weights_sha256
    for actors in (1, 2, 3):
        run = str(actors)
        assert train(job, run, **{"resources.actors": actors}).weights_sha256 == expected
        assert timeless_rows(run) == timeless_rows("0")
        roles = sorted(event["role"] for event in started(run))
        assert roles == ["actor"] * actors + ["learner", "parameter_server", "runner"]
        assert len({event["pid"] for event in started(run)}) == len(roles)
    assert (os.environ.get("RAY_AUTH_TOKEN"), signal.getsignal(signal.SIGTERM)) == settings


def test_a_short_job_needs_no_ray_and_its_resume_may_have_many_shards_on_an_actor():
    job = small_job("CartPole-v1", shards=40, envs=1, steps=3000, resources={}, stop={"at_step": 900})
    assert command("train", write_job(job), "--out", "run").returncode == 0
    assert len({event["pid"] for event in started("run")}) == 1
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert len({event["pid"] for event in started("run")}) > 3
    with torch.no_grad():  # A program that uses torch keeps Ray, so that it can't disturb the learner.
        assert resumed.weights_sha256 == train(job, "straight", **{"stop.at_step": None}).weights_sha256


@pytest.mark.parametrize(
    ("name", "env", "replay"),
    [
        ("sac", "Pendulum-v1", {"prioritized": True, "shards": 2, "n_step": 2}),
        ("td3", toy("Wanderer"), {"shards": 1}),
        ("dqn", "CartPole-v1", {"prioritized": True, "shards": 4}),
    ],
)
@pytest.mark.long_after_the_first
def test_any_number_of_actors_gives_the_same_weights_and_rows_with_a_replay(name, env, replay):
    keys = {"replay": {**replay, "capacity": 300}, "algorithm": {"batch_size": 130}, "network": {"hidden": [160, 160]}}
    job = replay_job(name, env, envs=3, length=11, steps=500, **keys)
    expected = train(job, "0").weights_sha256
    assert train(job, "other", seed=1).weights_sha256 != expected
    for actors in (1, 2):
        assert train(job, run := str(actors), **{"resources.actors": actors}).weights_sha256 == expected
        assert timeless_rows(run) == timeless_rows("0")
        assert len({event["pid"] for event in started(run) if event["role"] == "replay"}) == replay["shards"]


@pytest.mark.parametrize(
    "keys",
    [
        {"network": {"memory": "lstm", "critic_only": "cell"}},
        {"network": {"memory": "gru", "encoder": "own_code:Habits"}, "algorithm": "own_code:Jitter"},
    ],
)
@pytest.mark.long
def test_networks_that_act_in_torch_give_the_same_weights_on_actors(keys):
    job = small_job(task("Console", picture=True), shards=3, evaluation={"episodes": 2}, **keys)
    assert train(job, "2", **{"resources.actors": 2}).weights_sha256 == train(job, "0").weights_sha256
    assert timeless_rows("2") == timeless_rows("0")


def test_a_league_gives_the_same_weights_and_rows_on_two_actors():
    league = {"scheme": "alphastar", "snapshot_every_steps": 100, "exploiter_timeout_steps": 200, "pool_size": 5}
    job = small_job(TICTACTOE, 3, 4, steps=1500, league=league, algorithm="impala", evaluation={"every_steps": 700})
    assert train(job, "2", **{"resources.actors": 2}).weights_sha256 == train(job, "0").weights_sha256
    assert timeless_rows("2") == timeless_rows("0")


@pytest.mark.long
def test_a_killed_run_with_a_replay_of_several_segments_resumes_to_the_same_weights():
    keys = {"replay": {"prioritized": True, "capacity": 1500}, "checkpoint": {"every_steps": 400}}
    job = replay_job("dqn", toy("stacked", side=2000), length=25, network={"hidden": [2], "encoder": "flat"}, **keys)
    job["algorithm"] |= {"updates_per_step": 0.02, "batch_size": 4}
    words = ["train", write_job(job), "resources.actors=2", "steps=1e9", "--out", "run"]
    with subprocess.Popen([*TROUPER, *words], env=environment()) as process:
        try:
            wait_until(lambda: len(rows("run")) > 25)
        finally:
            process.kill()
    assert len(list(Path("run/checkpoints/replay").glob("*.safetensors"))) >= 3
    steps = rows("run")[-1]["env_steps"] + 500
    assert command("resume", "run", "resources.actors=1", f"steps={steps}").returncode == 0
    assert summary("run")["weights_sha256"] == train(job, "straight", steps=steps).weights_sha256
    assert timeless_rows("run") == timeless_rows("straight")


@pytest.mark.parametrize("source", ["numpy", "torch"])
@pytest.mark.long_after_the_first
def test_an_env_that_uses_global_generators_gives_the_same_weights_too(source):
    job = small_job(toy("Wanderer", source=source), shards=3)
    assert train(job, "2", **{"resources.actors": 2}).weights_sha256 == train(job, "0").weights_sha256


@pytest.mark.long
def test_a_learner_with_two_threads_and_a_wide_network_gives_the_same_weights_too():
    keys = {"network": {"hidden": [256, 256]}, "resources": {"actors": 0, "threads": 2}}
    job = small_job("CartPole-v1", envs=32, length=64, steps=9000, **keys)
    assert train(job, "2", **{"resources.actors": 2}).weights_sha256 == train(job, "0").weights_sha256


@pytest.mark.parametrize(
    ("algorithm", "env", "ending", "status"),
    [
        ("ppo", "CartPole-v1", signal.SIGINT, 130),
        ("impala", "Acrobot-v1", signal.SIGTERM, 143),
        ("impala", "CartPole-v1", signal.SIGKILL, -9),
    ],
)
@pytest.mark.long_after_the_first
def test_a_stopped_run_resumes_on_other_actors_to_the_same_weights(algorithm, env, ending, status):
    job = small_job(env, shards=3, envs=4, length=32, algorithm=algorithm, checkpoint={"every_steps": 2000})
    words = ["train", write_job(job), "resources.actors=2", "steps=1e9", "--out", "run"]
    with subprocess.Popen([*TROUPER, *words], env=environment(), start_new_session=True) as process:
        try:
            wait_until(lambda: len(rows("run")) > 12)
        finally:
            os.killpg(process.pid, ending)  # to the whole group, as a terminal does
    assert process.returncode == status
    logged = rows("run")[-1]["env_steps"]
    if ending != signal.SIGKILL:
        assert summary("run")["status"] == "interrupted"
        assert Path(f"run/checkpoints/step-{summary('run')['env_steps']:012}").is_dir()
        assert summary("run")["env_steps"] >= logged
    assert command("resume", "run", "resources.actors=3", f"steps={logged + 3000}").returncode == 0
    assert summary("run")["weights_sha256"] == train(job, "straight", steps=logged + 3000).weights_sha256
    assert summary("run")["exact"]
    assert timeless_rows("run") == timeless_rows("straight")


@pytest.mark.long
def test_an_env_that_a_script_defines_and_registers_reaches_the_actors():
    Path("script.py").write_text("""
import gymnasium, toy_envs, trouper

class Mine(toy_envs.Wanderer):
    pass

gymnasium.register("Mine-v0", entry_point="__main__:Mine")
for out, env, actors in [("a", "Mine-v0", 0), ("b", "Mine-v0", 1), ("c", {"factory": Mine}, 1)]:
    print(trouper.train({"env": env, "steps": 1, "resources": {"actors": actors}}, out).weights_sha256)
""")
    first, *others = subprocess.check_output([sys.executable, "script.py"], env=environment(), text=True).split()
    assert others == [first, first]


@pytest.mark.long
def test_arrival_order_lets_quick_shards_run_ahead_of_a_slow_one_within_the_lag():
    job = small_job(toy("SlowWhereFirst"), algorithm="impala", steps=2000, rollout={"order": "arrival", "lag": 3})
    train(job, **{"resources.actors": 2, "tracking.info": ["slow"]})
    assert max(row["policy_lag_max"] for row in rows("run")) == 3
    assert 0 < sum(row["info/slow"] for row in rows("run")) / len(rows("run")) < 0.4
