"""Recovery in one process. The system tests kill real ones."""

import ctypes
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from rig import MODES, command, replay_job, rows, small_job, summary, timeless_rows, toy, train, write_job

import trouper
from trouper.envs.watchdog import watchdog
from trouper.errors import EnvFault, RunError, WorkerLost
from trouper.storage import checkpoints, files
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.observer import Observer
from trouper.training import incidents
from trouper.training.provenance import Inputs
from trouper.training.signals import StopRequest


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize(
    "job", [small_job, lambda env: small_job(env, algorithm="impala"), lambda env: replay_job("dqn", env)]
)
def test_an_env_that_raises_once_is_rebuilt_and_the_result_is_the_same(job, mode, caplog):
    result = train(job(toy("Faulty", mode, fault="raise", heals=True)))
    assert (result.restarts, result.exact) == (1, True)
    assert "the simulator broke" in caplog.text
    assert result.weights_sha256 == train(job(toy("Faulty", mode, fault=None)), "calm").weights_sha256
    assert timeless_rows("run") == timeless_rows("calm")


def test_a_shard_in_the_learner_that_raises_once_takes_the_run_back_to_its_checkpoint(monkeypatch):
    from trouper.envs.tensor.driver import TensorEnvs

    job = small_job({"source": "tensor", "id": "CartPole-v1"}, algorithm="impala", checkpoint={"every_steps": 96})
    expected, step, calls = train(job, "calm").weights_sha256, TensorEnvs.step, iter(range(100, -999, -1))
    monkeypatch.setattr(TensorEnvs, "step", lambda *args: step(*args) if next(calls) else 1 / 0)
    assert train(job).weights_sha256 == expected
    assert timeless_rows("run") == timeless_rows("calm")
    assert [event["remedy"] for event in rows("run", "events") if event["event"] == "lost"] == [
        "going back to the last checkpoint"
    ]


def test_an_env_that_keeps_failing_ends_the_run_with_its_traceback_shard_and_seeds():
    expected = (
        r"(?s)shard 0, step \d+: the env, with the job's seed 7, raised.*toy_envs.py.*the simulator broke\n"
        r"This was env 0, 4 steps after reset\(seed=\d+\)\.\nShard 0 failed 4 times in a row"
    )
    with pytest.raises(trouper.RunError, match=expected):
        train(small_job(toy("Faulty", fault="raise"), seed=7))
    assert summary("run")["restarts"] == 3


def test_a_bad_value_is_not_tried_again():
    with pytest.raises(trouper.RunError, match="non-finite"):
        train(small_job(toy("Faulty", fault="reward")))
    assert summary("run")["restarts"] == 0


@pytest.mark.long
def test_an_env_that_hangs_in_one_process_shows_where():
    done = command("train", write_job(small_job(toy("Faulty", fault="hang"), rollout={"timeout_s": 0.5})))
    assert done.returncode == 1
    assert all(part in done.stderr for part in ("hung", "time.sleep(3600)", "rollout.timeout_s", "4 times in a row"))


def test_a_rebuild_that_differs_restarts_the_episodes_and_says_so(monkeypatch):
    import toy_envs

    step, calls = toy_envs.Wanderer.step, iter(range(150, -999, -1))
    monkeypatch.setattr(toy_envs.Wanderer, "step", lambda *args: step(*args) if next(calls) else 1 / 0)
    result = train(small_job(toy("Wanderer", source="numpy")))
    assert (result.status, result.env_steps, result.exact) == ("succeeded", 256, False)
    assert "numpy's global generator" in result.inexact_reasons[0]


@pytest.mark.parametrize(
    ("kind", "progress", "pause", "retried"),
    [(EnvFault, 0, 999, 3), (EnvFault, 1, 1, 5), (WorkerLost, 0, 1, 8), (WorkerLost, 1, 1, 30), (EnvFault, 1, 200, 50)],
)
def test_how_many_failures_are_retried(kind, progress, pause, retried, monkeypatch):
    record = incidents.Incidents(folder := RunFolder("."), StopRequest(), [], Observer(), Inputs([]))
    for count in range(50):
        monkeypatch.setattr(time, "monotonic", lambda count=count: count * pause)
        record.at(count * progress, 0)
        record.record_retry(kind("it broke", f"bystander {count}"), "ignoring it")
        try:
            record.record_retry(kind("it broke", "the culprit"), "trying again")
        except RunError:
            break
    assert sum(event["what"] == "the culprit" for event in folder.events("lost")) == retried


def test_a_run_that_was_killed_as_it_wrote_its_first_files_can_go_on():
    expected = train(job := small_job(toy("Counter")), "calm").weights_sha256
    for run, name in (("a", ".job.yaml.part"), ("b", "job.yaml")):
        Path(run).mkdir()
        Path(run, name).write_text(json.dumps(job))
    assert train(job, "a").weights_sha256 == trouper.resume("b", progress=False).weights_sha256 == expected


@pytest.mark.parametrize(("faults", "exact"), [({13, 15}, True), ({13, 15, 16, 17}, False)])
@pytest.mark.parametrize("mode", [None, "NEXT_STEP"])
def test_a_replay_in_which_the_env_raises_is_tried_again(mode, faults, exact, monkeypatch):
    import toy_envs

    job = small_job(toy("Counter", mode, length=50), shards=1, envs=1, steps=32)
    expected, step, calls = train(job, "calm").weights_sha256, toy_envs.Counter.step, itertools.count()

    def flaky(*args):  # It leaves the probe alone.
        return 1 / 0 if Path("run/job.yaml").exists() and next(calls) in faults else step(*args)

    monkeypatch.setattr(toy_envs.Counter, "step", flaky)
    result = train(job)
    assert (result.weights_sha256 == expected, result.exact) == (exact, exact)
    assert exact or "ZeroDivisionError" in result.inexact_reasons[0]


@pytest.mark.parametrize("close", [sys.exit, lambda: time.sleep(3600)])
def test_a_broken_env_whose_close_exits_or_hangs_is_still_replaced(close, monkeypatch):
    import toy_envs

    def once(env):
        if env.steps == env.at and not Path("closed").exists():
            Path("closed").touch()
            close()

    monkeypatch.setattr(toy_envs.Faulty, "close", once)
    assert train(small_job(toy("Faulty", fault="raise", heals=True), rollout={"timeout_s": 1})).restarts == 1
    assert Path("closed").exists()


def test_the_watchdog_interrupts_no_system_call_before_its_time():
    with watchdog(2):
        assert [ctypes.CDLL(None).usleep(100_000) for _ in range(6)] == [0] * 6


def test_a_worker_that_is_stuck_in_native_code_ends():
    program = """
import ctypes
from trouper.envs import watchdog
watchdog.SECONDS_TO_BUILD, mutex = 0, ctypes.create_string_buffer(64)
watchdog.exit_if_stuck()
with watchdog.watchdog(0.2):
    print(ctypes.CDLL(None).pthread_mutex_lock(mutex), flush=True)
    ctypes.CDLL(None).pthread_mutex_lock(mutex)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (1, b"0\n", b"")


def test_a_fault_of_training_that_shows_before_an_evaluation_is_not_blamed_on_it():
    job = small_job(toy("Faulty", fault="reward"), algorithm="impala", evaluation={"every_steps": 32, "episodes": 1})
    with pytest.raises(trouper.RunError, match="non-finite") as caught:
        train(job)
    assert "evaluation=false" not in str(caught.value)


def test_a_disk_that_stays_full_fails_the_run_and_its_resume_in_words(monkeypatch):
    job, write = small_job(toy("Counter"), checkpoint={"every_steps": 64}), files.write_durably

    def fill(path, content):
        path.touch()
        write(Path("/dev/full") if len(rows("run")) > 2 else path, content)

    with monkeypatch.context() as full:
        for module in (files, checkpoints):
            full.setattr(module, "write_durably", fill)
        for start in (lambda: train(job), lambda: trouper.resume("run", progress=False)):
            with pytest.raises(trouper.RunError, match="make room"):
                start()
            assert (summary("run")["status"], list(Path("run").glob(".*.part"))) == ("failed", [])
    assert trouper.resume("run", progress=False).weights_sha256 == train(job, "calm").weights_sha256
