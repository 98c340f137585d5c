"""Simulators that need a process, a port or a folder of their own."""

import os
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest
from rig import command, rows, small_job, summary, toy, train, write_job

import trouper
from trouper.api.evaluation import evaluate_run

user = partial(toy, module="user_envs")
EVALUATION = {"every_steps": 128, "episodes": 4, "envs": 2}


def children():
    return [child for child in psutil.Process().children(True) if "trouper.envs.child" in " ".join(child.cmdline())]


@pytest.mark.parametrize(
    ("env", "length", "exact"),
    [
        (user("SharedClock"), 4, True),
        (user("SharedClock", noisy=True), 4, False),
        (user("SharedClockPair"), 3, True),
    ],
)
def test_copies_that_share_a_simulator_get_a_process_each(env, length, exact):
    assert train(small_job(env, evaluation=EVALUATION)).exact == exact
    assert {row[name] for row in rows("run") for name in ("episode_length", "eval_length") if name in row} == {length}
    assert "isolated: true" in Path("run/job.yaml").read_text()
    assert children() == []


def test_a_simulator_that_crashes_when_it_starts_twice_trains_resumes_and_is_scored():
    for words in (("train", write_job(small_job(user("StartsOnce"))), "--out", "run"), ("resume", "run", "steps=300")):
        assert command(*words).returncode == 0
    assert (summary("run")["exact"], command("eval", "run").returncode) == (True, 0)


def test_turning_isolation_off_for_such_an_env_is_not_exact():
    assert "disturb each other" in train(small_job(user("SharedClock") | {"isolated": False})).inexact_reasons[0]


@pytest.mark.parametrize("env", [user("Curriculum"), user("pair_in_turns"), user("DoorsWithAMethod", "SAME_STEP")])
def test_isolation_changes_nothing_for_an_env_that_does_not_need_it(env):
    assert train(small_job(env | {"isolated": True})).weights_sha256 == train(small_job(env), "other").weights_sha256


def test_an_isolated_copy_that_dies_is_rebuilt_with_its_global_generators():
    job = small_job(toy("Wanderer", source="numpy") | {"isolated": True, "wrappers": "user_envs:DiesOnce"}, steps=400)
    straight = train(job, "straight")
    Path("fuse").touch()
    result = train(job)
    assert (result.weights_sha256, result.restarts, result.exact) == (straight.weights_sha256, 1, True)


@pytest.mark.parametrize(("actors", "isolated"), [(0, "auto"), (0, True), (2, "auto")])
def test_no_two_live_copies_have_the_same_index(actors, isolated, tmp_path):
    job = small_job(user("OnAPort", address=str(tmp_path)[-60:]) | {"isolated": isolated}, evaluation=EVALUATION)
    train(job, **{"resources.actors": actors})
    result = trouper.resume("run", overrides={"steps": 400}, progress=False)
    assert (result.restarts, result.exact, evaluate_run("run").episodes) == (1, True, 4)
    assert set(Path("indices").read_text().split()) == set("012345")


def test_an_env_on_one_port_is_refused_with_the_cure(tmp_path):
    with pytest.raises(trouper.JobError, match=r"two copies of it can't run at once.*env_index"):
        train(small_job(user("on_one_port", address=str(tmp_path)[-60:])))


def test_an_envs_folder_and_signal_handlers_are_its_own():
    Path("simulator").mkdir()
    Path("simulator/reward.txt").write_text("2")
    before = os.getcwd(), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(small_job(user("Intruder"), 1, 1, steps=1000), "runs/x")
    assert (os.getcwd(), signal.getsignal(signal.SIGINT)) == before
    assert (summary("runs/x")["status"], summary("runs/x")["mean_return"]) == ("interrupted", 10)
