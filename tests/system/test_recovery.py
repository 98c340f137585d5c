"""Losing real processes."""

import os
import signal
import subprocess
import sys

import pytest
from rig import (
    ROOT,
    TROUPER,
    environment,
    rows,
    small_job,
    summary,
    timeless_rows,
    toy,
    train,
    wait_until,
    write_job,
)

import trouper

ON_RAY = {"resources.actors": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="it adopts orphans, to find what is left")
@pytest.mark.parametrize(("job", "kills"), [("sac", 2), ("sac", 6), ("league", 3)])
@pytest.mark.long_after_the_first
def test_kills_at_random_moments_change_nothing(job, kills):
    chaos = [sys.executable, ROOT / "benchmarks/chaos.py", f"--only=^{job}$", f"--kills={kills}"]
    assert "| same |" in subprocess.check_output(chaos, text=True)


@pytest.mark.parametrize("fault", ["raise", "exit", "hang"])
@pytest.mark.long_after_the_first
def test_an_env_that_fails_once_costs_only_its_actor(fault, capfd):
    keys = {"algorithm": "impala", "rollout": {"timeout_s": 1}, "evaluation": {"every_steps": 48, "episodes": 1}}
    result = train(small_job(toy("Faulty", fault=fault, heals=True), 3, steps=400, **keys), **ON_RAY)
    calm = train(small_job(toy("Faulty", fault=None), 3, steps=400, **keys), "calm")
    assert (result.weights_sha256, result.exact) == (calm.weights_sha256, True)
    assert timeless_rows("run") == timeless_rows("calm")
    roles = [event["role"] for event in rows("run", "events") if event["event"] == "started"]
    assert (roles.count("learner"), roles.count("actor")) == (1, 2 + result.restarts)
    assert result.restarts
    assert "raylet" not in "".join(capfd.readouterr())


@pytest.mark.long
def test_an_env_that_keeps_ending_its_process_fails_the_run_and_keeps_its_checkpoints():
    job = small_job(toy("Faulty", fault="exit"), shards=1, seed=3, checkpoint={"every_steps": 16})
    with pytest.raises(trouper.RunError, match=r"actor 0 was lost.*shard 0 \(toy_envs:Faulty, seed 3\)\n.* 9 times"):
        train(job, **{"resources.actors": 1})
    assert summary("run")["status"] == "failed"
    assert trouper.load_policy("run", checkpoint=64).act([0]) in (0, 1)


@pytest.mark.parametrize(("role", "order"), [("actor", "fixed"), ("actor", "arrival"), ("parameter_server", "fixed")])
@pytest.mark.long_after_the_first
def test_a_frozen_worker_is_replaced(role, order):
    def pids():
        return [event["pid"] for event in rows("run", "events") if event.get("role") == role]

    job = small_job(
        "CartPole-v1", steps=10**9, rollout={"timeout_s": 1, "order": order}, checkpoint={"every_steps": 999}
    )
    words = ["train", write_job(job), "resources.actors=2", "--out", "run"]
    with subprocess.Popen([*TROUPER, *words], env=environment()) as process:
        try:
            wait_until(lambda: len(rows("run")) > 3)
            os.kill((before := pids())[0], signal.SIGSTOP)
            wait_until(lambda: pids() != before and rows("run", "events")[-1]["event"] == "checkpoint")
        finally:
            process.terminate()
    assert (process.returncode, summary("run")["restarts"]) == (143, 1)
    if order == "fixed":
        assert summary("run")["weights_sha256"] == train(job, "calm", steps=summary("run")["env_steps"]).weights_sha256
