"""Several learners on Gloo, and GPU placement, on real Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from rig import (
    TENSOR_CARTPOLE,
    TROUPER,
    command,
    environment,
    replay_job,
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
from trouper.runtime.embedded import embedded_head
from trouper.storage.run_folder import RunFolder

MIXED = [{"count": 2, "envs": 3}, {"envs": 6, "env": TENSOR_CARTPOLE}]
ON_PRETEND_GPUS = """
import sys, pretend_gpu, ray, trouper
ray.init(address=sys.argv[1], runtime_env={"worker_process_setup_hook": "pretend_gpu.install"})
for colocate in ("false", "true"):
    trouper.train("job.json", colocate, overrides=[f"resources.colocate={colocate}"], progress=False)
trouper.train("job.json", "central", overrides=["rollout.inference=central"], progress=False)
with pretend_gpu.installed():
    for out, inference in (("inline", "actors"), ("central inline", "central")):
        overrides = ["resources.actors=0", f"rollout.inference={inference}"]
        trouper.train("job.json", out, overrides=overrides, progress=False)
"""


def started(run, role):
    return [event for event in rows(run, "events") if event.get("role") == role]


def arrays(run):
    return RunFolder(run).checkpoints.policy(None).weights.unpack()


def test_gloo_learners_stay_identical_match_one_learner_and_equal_threads(caplog):
    keys = {"algorithm": {"adaptive_kl": 0.008, "epochs": 2}, "normalize": {"rewards": True}, "steps": 500}
    job = small_job("CartPole-v1", MIXED, length=16, checkpoint={"every_steps": 1}, **keys)
    on_ray = {"resources.learners": 2, "resources.actors": 1, "resources.colocate": True}
    assert (
        train(job, "gloo", **on_ray).weights_sha256 == train(job, "threads", **{"resources.learners": 2}).weights_sha256
    )
    assert timeless_rows("gloo") == timeless_rows("threads")
    assert len({event["pid"] for event in started("gloo", "learner")}) == 2
    assert not caplog.records  # The runner compares the learners' weights at each checkpoint.
    train(job, "one")
    torch.testing.assert_close(arrays("gloo"), arrays("one"), atol=1e-5, rtol=0)


@pytest.mark.long
def test_three_learners_share_a_prioritised_replay_as_threads_do():
    job = replay_job("sac", "Pendulum-v1", {"updates_per_step": 0.2}, envs=3, replay={"prioritized": True})
    hashes = {train(job, str(n), **{"resources.learners": 3, "resources.actors": n}).weights_sha256 for n in (0, 1)}
    assert len(hashes) == 1


@pytest.mark.long
def test_learners_listen_on_loopback_and_the_loss_of_one_rolls_the_run_back():
    job = small_job("CartPole-v1", steps=10**9, algorithm="impala", envs=8, rollout={"order": "arrival"})
    words = ["train", write_job(job), "resources.actors=1", "resources.learners=2", "--out", "run"]
    with subprocess.Popen([*TROUPER, *words], env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: len(rows("run")) > 3)
            learners = [psutil.Process(event["pid"]) for event in started("run", "learner")]
            bound = {c.laddr.ip for learner in learners for c in learner.net_connections("inet")}
            assert bound <= {"127.0.0.1", "::ffff:127.0.0.1"}
            os.kill(learners[1].pid, signal.SIGKILL)
            wait_until(lambda: len(started("run", "learner")) == 4 and len(rows("run")) > 3)
            process.terminate()
            assert "was lost: it crashed" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, summary("run")["restarts"]) == (143, 1)


@pytest.mark.long
def test_an_env_that_fails_beside_one_learner_fails_the_run():
    groups = [{}, {"env": toy("Faulty", fault="raise")}]
    with pytest.raises(trouper.RunError, match="Faulty, shard 1"):
        train(small_job(toy("Faulty", fault=None), groups, steps=1000, resources={"actors": 1, "learners": 2}))


@pytest.mark.long
def test_placement_on_a_ray_with_logical_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    groups = [{"envs": 3}, {"count": 2, "envs": 6, "env": TENSOR_CARTPOLE}]
    keys = {
        "algorithm": {"name": "impala", "minibatches": 1},
        "network": {"hidden": [8]},
        "evaluation": {"episodes": 1},
    }
    write_job(small_job("CartPole-v1", groups, length=4, resources={"device": "cuda"}, **keys))
    with embedded_head(workers=2, gpus=2, bytes_in_flight=0) as head:
        address, variables = (
            head.address(),
            environment(RAY_AUTH_TOKEN=head.token, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        )
        done = subprocess.run(
            [sys.executable, "-c", ON_PRETEND_GPUS, address], env=variables, capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0, done.stderr
        if not torch.cuda.is_available():
            words = ["train", "env=CartPole-v1", "steps=1", "resources.actors=1", "--ray", address]
            done = command(*words, "network.hidden=[256,256]", "--out", "auto", env=variables)
            assert (done.returncode, "trains on the CPU, because on the node" in done.stderr) == (0, True)
            assert "device: cpu" in Path("auto/job.yaml").read_text()
            assert "a worker needs CUDA" in command(*words, "resources.device=cuda", env=variables).stderr
    (learner,), actors = started("false", "learner"), started("false", "actor")
    spare = {"0": "1", "1": "0"}[learner["gpus"]]
    assert sorted(actor["gpus"] for actor in actors) == ["", spare, spare]
    assert [event["gpus"] for role in ("actor", "parameter_server") for event in started("true", role)] == ["", ""]
    assert len({summary(run)["weights_sha256"] for run in ("false", "true", "inline")}) == 1
    assert [event["gpus"] for event in started("central", "inference")] in (["0"], ["1"])
    assert summary("central")["weights_sha256"] == summary("central inline")["weights_sha256"]
