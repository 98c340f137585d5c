"""A frozen worker is noticed and replaced, a slow one is left alone, and what workers print is shown."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import scripted
from rig import HELPERS, command, replay_job, rows, small_job, toy, train, wait_until, write_job

from trouper.api.training import Launch, train_draft
from trouper.errors import WorkerLost
from trouper.runtime import monitor
from trouper.runtime.launch import embedded_runtime
from trouper.runtime.probe import ProbeRequest, WorkerProcess, probe
from trouper.spec.draft import Draft
from trouper.telemetry.observer import Observer
from trouper.training import progress


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(monitor, "_STOPPED_SECONDS", 4)
    monkeypatch.setattr(monitor, "_LEAST_BLOCKED_SECONDS", 3)
    monkeypatch.setattr(progress, "_STALE", (1, 3))
    monkeypatch.setattr(progress, "_ALARMING", (2, 10))
    monkeypatch.setenv("PYTHONPATH", str(HELPERS), prepend=os.pathsep)


class Freezer(Observer):
    """Stops the newest process of each role in turn, a few rounds apart."""

    def __init__(self, roles):
        self.roles, self.rates, self.furthest = list(roles), [], 0

    def progress(self, progress):
        self.rates.append(progress.steps_per_second)
        if self.roles and progress.env_steps >= self.furthest + 128:
            role, self.furthest = self.roles.pop(0), progress.env_steps
            os.kill([event["pid"] for event in rows("run", "events") if event.get("role") == role][-1], signal.SIGSTOP)


@pytest.mark.usefixtures("impatient")
def test_a_frozen_learner_replay_shard_or_parameter_server_is_replaced(caplog):
    job = replay_job("sac", toy("Wanderer"), steps=640, checkpoint={"every_steps": 64})
    freezer = Freezer(["learner", "replay", "parameter_server"])
    result = train_draft(
        Draft.of(job).override({"resources.actors": 1}), "run", Launch(progress=False, observer=freezer)
    )
    lost = [event for event in rows("run", "events") if event["event"] == "lost"]
    assert [event["what"] for event in lost] == ["the learner", "replay shard 0", "the parameter server"]
    assert all("frozen by a signal" in event["reason"] for event in lost)
    assert (0 in freezer.rates, freezer.rates[-1] > 0, "no round has ended for" in caplog.text) == (True, True, True)
    assert (result.weights_sha256, result.exact) == (train(job, "straight").weights_sha256, True)


@pytest.mark.usefixtures("impatient")
@pytest.mark.long_after_the_first
@pytest.mark.parametrize("how", ["signal", "keeping_the_lock"])
def test_an_actor_that_freezes_in_an_evaluation_is_replaced(how):
    evaluation = {"every_steps": 128, "episodes": 2, "env": toy("FreezesOnce", how=how)}
    job = small_job(toy("Wanderer"), evaluation=evaluation, rollout={"timeout_s": 3 if how != "signal" else 300})
    result = train(job, **{"resources.actors": 1})
    assert [event["what"] for event in rows("run", "events") if event["event"] == "lost"] == ["actor 0"]
    assert (result.weights_sha256, result.exact) == (train(job, "straight").weights_sha256, True)


@pytest.mark.usefixtures("impatient")
def test_a_worker_is_ended_if_it_is_blocked_and_not_if_it_computes_idles_or_waits_for_another():
    with embedded_runtime(3, 0, 0) as runtime:
        busy, waiting, idle = (runtime.start(name, scripted.Dawdler, cpus=0) for name in ("a", "b", "c"))
        assert [
            runtime.get(call)
            for call in (busy.call(scripted.Dawdler.compute, 8), waiting.call(scripted.Dawdler.sleep, 8))
        ] == ["done"] * 2
        with pytest.raises(WorkerLost, match="the process of b was ended, because it was blocked for 3 s"):
            runtime.get(waiting.call(scripted.Dawdler.sleep, 3600))
        assert runtime.get(busy.call(scripted.Dawdler.sleep, 4)) == "done"  # The limit has doubled.
        assert runtime.get(idle.call(scripted.Dawdler.sleep, 0)) == "done"


def test_what_an_env_prints_on_an_actor_is_shown():
    done = command("train", write_job(small_job(toy("Chatty", size=0))), "resources.actors=1")
    assert done.stderr.count("(actor 0) a line from the env's constructor") == 4
    assert "left out" not in done.stderr


def test_a_flood_of_prints_is_bounded_on_the_disk_and_on_the_screen():
    job, sizes = write_job(small_job(toy("Chatty", size=100_000), length=50, steps=4000)), []
    with ThreadPoolExecutor() as pool:
        training = pool.submit(command, "train", job, "resources.actors=1", "--out", "run")
        actor = wait_until(lambda: [event["pid"] for event in rows("run", "events") if event.get("role") == "actor"])[0]
        output = Path(next(file.path for file in psutil.Process(actor).open_files() if file.fd == 1))
        while not training.done():
            sizes += [file.stat().st_size for file in [output] if file.exists()]
            time.sleep(0.1)
    shown = [line for line in training.result().stderr.splitlines() if line.startswith("(")]
    assert 500 <= len(shown) < 1000
    assert "more bytes of output were left out" in shown[-1]
    assert (max(sizes) < 200e6, output.exists()) == (True, False)  # of the 400 MB that it printed


def test_output_that_a_script_empties_is_read_from_its_start():
    Path("output").write_text("short\n")
    (answer,) = probe([ProbeRequest(WorkerProcess("", os.getpid(), "output"), offset=1000)])
    assert (answer.text, answer.offset) == ("short\n", 6)
