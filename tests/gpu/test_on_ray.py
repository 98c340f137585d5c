"""The promise on a real GPU, with Ray's processes around it."""

import os
import signal
import subprocess

import pytest
from rig import (
    PONG,
    TENSOR_CARTPOLE,
    TROUPER,
    environment,
    replay_job,
    rows,
    small_job,
    summary,
    task,
    train,
    wait_until,
    write_job,
)

CENTRAL, CUDA = {"inference": "central"}, {"resources.device": "cuda"}
JOBS = {
    "cpu actors": small_job("CartPole-v1", steps=1000, algorithm="impala"),
    "gpu actors": small_job(TENSOR_CARTPOLE, 2, 16, steps=2000, resources={"colocate": False}),
    "replay shards": replay_job("sac", "Pendulum-v1", replay={"prioritized": True, "shards": 2}),
    "nature cnn": small_job(task("Spot", shape=[84, 84, 3]), network={"encoder": "nature"}),
    "resnet": small_job(task("Spot", shape=[32, 32, 3]), network={"encoder": "resnet"}),
    "central inference": small_job(
        task("Spot", shape=[32, 32, 3]), 4, algorithm="impala", network={"encoder": "resnet"}, rollout=CENTRAL
    ),
    "league": small_job(PONG, 2, 8, steps=2000, league={"scheme": "alphastar", "snapshot_every_steps": 500}),
}


@pytest.mark.parametrize("name", JOBS)
def test_two_actors_give_the_weights_of_one_process(real_gpu, name):
    on_ray, inline = (train(JOBS[name], str(actors), **CUDA, **{"resources.actors": actors}) for actors in (2, 0))
    assert on_ray.weights_sha256 == inline.weights_sha256
    assert [event["gpus"] for event in rows("2", "events") if event.get("role") == "learner"] == ["0"]


@pytest.mark.parametrize("role", ["learner", "inference"])
def test_a_killed_learner_or_inference_server_changes_nothing(real_gpu, role):
    keys = {"checkpoint": {"every_steps": 1000}, "resources": {"actors": 0, "device": "cuda"}}
    job = small_job("CartPole-v1", steps=12_000, rollout=CENTRAL if role == "inference" else {}, **keys)
    words = ["train", write_job(job), "resources.actors=2", "--out", "run"]
    with subprocess.Popen([*TROUPER, *words], env=environment()) as process:
        try:
            wait_until(lambda: any(event["event"] == "checkpoint" for event in rows("run", "events")))
            os.kill(next(own["pid"] for own in rows("run", "events") if own.get("role") == role), signal.SIGKILL)
            assert process.wait(timeout=200) == 0
        finally:
            process.kill()
    assert (summary("run")["restarts"], summary("run")["exact"]) == (1, True)
    assert summary("run")["weights_sha256"] == train(job, "calm").weights_sha256
