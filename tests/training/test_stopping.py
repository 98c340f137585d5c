"""A stop saves the last finished round at once, however long the next would take."""

import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from rig import (
    TROUPER,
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
from trouper.learner.learner import Learner
from trouper.storage.run_folder import RunFolder
from trouper.training import plan, runner, saver


def stall_at_call(monkeypatch, owner, name, number):
    """That call gets a Ctrl-C, and would then take an hour."""
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def stalling(*args):
        result = original(*args)
        if next(calls) == number:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(3600)
        return result

    monkeypatch.setattr(owner, name, stalling)


def require_exact_resume(job):
    resumed = trouper.resume("run", progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "straight").weights_sha256, True)
    assert timeless_rows("run") == timeless_rows("straight")


@pytest.mark.parametrize("actors", [0, 1])
def test_sigterm_in_a_round_that_would_take_an_hour_saves_the_one_before(actors):
    job = small_job(toy("Stalls", at=2000), length=50, steps=4000)
    Path("stall").touch()
    words = [*TROUPER, "train", write_job(job), f"resources.actors={actors}", "--out", "run"]
    with subprocess.Popen(words, env=environment()) as process:
        try:
            wait_until(Path("stalled").exists)
            process.terminate()
            assert process.wait(60) == 143
        finally:
            process.kill()
    Path("stall").unlink()
    saved = RunFolder(Path("run")).checkpoints.steps()
    assert saved == [summary("run")["env_steps"]] == [rows("run")[-1]["env_steps"]]
    assert (summary("run")["status"], saved[0] >= 1000) == ("interrupted", True)
    require_exact_resume(job)


@pytest.mark.parametrize(
    "job", [small_job(toy("Counter")), replay_job("dqn", toy("Counter"), replay={"capacity": 128}, steps=640)]
)
def test_a_stop_in_a_long_update_saves_the_round_before(monkeypatch, job):
    with monkeypatch.context() as patch:
        patch.setattr(saver.Saver, "should_take", lambda self, seconds: True)  # as it does for slow rounds
        stall_at_call(patch, Learner, "learn", 6)
        with pytest.raises(KeyboardInterrupt):
            train(job)
    assert RunFolder(Path("run")).checkpoints.steps() == [summary("run")["env_steps"]] == [160]
    require_exact_resume(job)


def test_the_replay_that_the_checkpoint_in_memory_needs_outlasts_later_rounds(monkeypatch):
    job = replay_job("dqn", toy("Counter"), replay={"capacity": 128}, steps=1280)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "ReplayPlan", partial(plan.ReplayPlan, segment_bytes=400))
        taken = iter([False] * 7 + [True])
        patch.setattr(saver.Saver, "should_take", lambda self, seconds: next(taken, False))
        stall_at_call(patch, Learner, "learn", 35)
        with pytest.raises(KeyboardInterrupt):
            train(job)
    assert RunFolder(Path("run")).checkpoints.latest().segments[0]
    assert summary("run")["env_steps"] == rows("run")[-1]["env_steps"] == 256
    require_exact_resume(job)


def test_a_stop_in_a_long_evaluation_leaves_it_for_the_resume(monkeypatch):
    job = small_job(toy("Counter"), evaluation={"every_steps": 128, "episodes": 2})
    with monkeypatch.context() as patch:
        patch.setattr(saver.Saver, "should_take", lambda self, seconds: True)
        stall_at_call(patch, runner.WorkerGroup, "evaluate", 1)
        with pytest.raises(KeyboardInterrupt):
            train(job)
    assert summary("run")["env_steps"] == 96
    require_exact_resume(job)


def test_checkpoints_by_the_clock_change_neither_the_result_nor_which_are_kept():
    job = small_job(toy("Counter"), checkpoint={"every_steps": 96})
    timed = train(job, **{"checkpoint.every_minutes": 1e-9})
    assert timed.weights_sha256 == train(job, "plain").weights_sha256
    saved = [event["env_steps"] for event in rows("run", "events") if event["event"] == "checkpoint"]
    assert saved == list(range(32, 257, 32))
    assert [RunFolder(Path(run)).checkpoints.steps() for run in ("run", "plain")] == [[96, 192, 256]] * 2
