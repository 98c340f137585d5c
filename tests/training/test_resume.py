import shutil
import signal
from pathlib import Path

import pytest
from rig import rows, small_job, summary, timeless_rows, toy, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trouper


def resume(run="run", **overrides):
    return trouper.resume(run, overrides=overrides, progress=False)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", toy("Wanderer", "NEXT_STEP")])
@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm": {"adaptive_kl": 0.002}, "normalize": {"rewards": True}},
        {"algorithm": {"lr": {"start": 1e-3, "end": 0, "steps": 640}, "target_kl": 1e-3}, "rollout": {"lag": 1}},
        {"algorithm": "impala"},
        {"algorithm": "impala", "rollout": {"lag": 3}},
    ],
)
def test_a_run_in_three_parts_equals_the_straight_run(env, keys):
    job = small_job(env, **keys)
    straight = train(job, "straight", steps=640)
    train(job, steps=1)
    resume(steps=320)
    result = resume(steps=640)
    assert (result.weights_sha256, result.updates) == (straight.weights_sha256, straight.updates)
    assert (result.exact, result.restarts) == (True, 2)
    assert timeless_rows("run") == timeless_rows("straight")


@pytest.mark.parametrize(("name", "exception"), [("SIGINT", KeyboardInterrupt), ("SIGTERM", SystemExit)])
def test_a_signal_saves_first(name, exception):
    job, handler = small_job(toy("Faulty", fault=name, at=20)), signal.getsignal(signal.Signals[name])
    with pytest.raises(exception):
        train(job)
    assert signal.getsignal(signal.Signals[name]) is handler
    assert (summary("run")["status"], summary("run")["env_steps"]) == ("interrupted", 96)
    assert resume().weights_sha256 == train(job, "straight").weights_sha256
    assert timeless_rows("run") == timeless_rows("straight")


def test_a_signal_in_the_last_round_lets_the_run_succeed_and_still_stops_the_program():
    with pytest.raises(KeyboardInterrupt):
        train(small_job(toy("Faulty", fault="SIGINT", at=60)))
    assert summary("run")["status"] == "succeeded"


def test_lowering_steps_does_not_turn_a_failed_run_into_a_success():
    with pytest.raises(trouper.RunError):
        train(small_job(toy("Faulty", fault="raise"), checkpoint={"every_steps": 32}))
    with pytest.raises(trouper.JobError, match="past that already"):
        resume(steps=10)
    assert summary("run")["status"] == "failed"


def test_an_env_that_cannot_be_rebuilt_makes_the_run_say_so_for_good(caplog):
    assert train(small_job(toy("Wanderer", source="numpy"))).exact
    resume(steps=512)
    assert "not exact" in caplog.text
    assert summary("run")["exact"] is False
    assert "at step 256" in resume(steps=600).inexact_reasons[0]


def test_rows_logged_after_the_checkpoint_are_replaced_in_both_logs():
    train(small_job(toy("Counter"), checkpoint={"every_steps": 128}))
    shutil.rmtree("run/checkpoints/step-000000000256")
    resume()
    board = EventAccumulator("run/tensorboard").Reload()
    assert [row["env_steps"] for row in rows("run")] == list(range(32, 257, 32))
    logged = [(event.step, event.value) for event in board.Scalars("value_loss")]
    assert logged == [(row["env_steps"], pytest.approx(row["value_loss"])) for row in rows("run")]


def test_a_run_that_died_before_its_first_checkpoint_restarts_aloud(caplog):
    with pytest.raises(trouper.RunError):
        train(small_job(toy("Faulty", fault="raise", at=20)))
    Path("broken").unlink()
    assert resume(steps=64).status == "succeeded"
    assert "starts again from step 0" in caplog.text
    assert [row["env_steps"] for row in rows("run")] == [32, 64]


def test_what_would_change_the_result_is_refused_by_override_or_by_edit():
    train(small_job(toy("Counter")))
    with pytest.raises(trouper.JobError, match=r"can't change algorithm\.gamma"):
        resume(**{"algorithm.gamma": 0.5, "steps": 512})
    job = Path("run/job.yaml")
    job.write_text(job.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(trouper.JobError, match=r"job\.yaml:\d+: a resume can't change seed"):
        resume(steps=512)


def test_a_change_of_threads_is_allowed_and_marked():
    train(small_job(toy("Counter")))
    assert "threads" in resume(**{"resources.threads": 2, "steps": 512}).inexact_reasons[0]


def test_resuming_a_complete_run_trains_nothing(caplog):
    first = train(small_job(toy("Counter")))
    assert resume() == first
    assert "raise steps to go on" in caplog.text
