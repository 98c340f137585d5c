"""Recovery in one process. The system tests kill real ones."""

import json
import time
from pathlib import Path

import pytest
from rig import MODES, command, replay_job, rows, small_job, summary, timeless_rows, toy, train, write_job

import trouper
from trouper.errors import EnvFault, RunError, WorkerLost
from trouper.storage.run_folder import RunFolder
from trouper.training import incidents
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
    ("kind", "progress", "pause", "forgiven"),
    [(EnvFault, 0, 999, 3), (EnvFault, 1, 1, 5), (WorkerLost, 0, 1, 8), (WorkerLost, 1, 1, 30), (EnvFault, 1, 200, 50)],
)
def test_how_many_setbacks_are_forgiven(kind, progress, pause, forgiven, monkeypatch):
    record = incidents.Incidents(folder := RunFolder("."), StopRequest(), [])
    for count in range(50):
        monkeypatch.setattr(time, "monotonic", lambda count=count: count * pause)
        record.at(count * progress)
        record.forgive(kind("it broke", f"bystander {count}"), "ignoring it")
        try:
            record.forgive(kind("it broke", "the culprit"), "trying again")
        except RunError:
            break
    assert sum(event["what"] == "the culprit" for event in folder.events("lost")) == forgiven


def test_a_run_that_was_killed_as_it_wrote_its_first_files_can_go_on():
    expected = train(job := small_job(toy("Counter")), "calm").weights_sha256
    for run, name in (("a", ".job.yaml.part"), ("b", "job.yaml")):
        Path(run).mkdir()
        Path(run, name).write_text(json.dumps(job))
    assert train(job, "a").weights_sha256 == trouper.resume("b", progress=False).weights_sha256 == expected
