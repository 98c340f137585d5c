"""A replay on the device is saved in segments, so that a checkpoint writes only its new rows."""

import shutil
from pathlib import Path

import pytest
from rig import TENSOR_PENDULUM, replay_job, train

import trouper
from trouper.storage.run_folder import RunFolder

SHORT = {**TENSOR_PENDULUM, "kwargs": {"max_episode_steps": 6}}


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr("trouper.replay.device_replay.SEGMENT_BYTES", 3000)  # about 60 rows
    monkeypatch.setattr("trouper.training.saver.Saver.should_take", lambda *args: False)


def job_with(**replay):
    replay = {"on_device": True, "capacity": 200, "n_step": 3, **replay}
    sizes = {"shards": [{"envs": 3}, {"envs": 1}], "steps": 640, "checkpoint": {"every_steps": 32, "keep": 99}}
    return replay_job("sac", SHORT, {"updates_per_step": 0.25}, replay=replay, **sizes)


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_resume_from_any_checkpoint_is_exact_and_each_holds_few_rows(prioritized):
    whole, checkpoints = train(job_with(prioritized=prioritized)), RunFolder("run").checkpoints
    saved = [checkpoints.whole(step) for step in checkpoints.steps()]
    assert max(sum(len(own["reward"]) for own in one.state["learner"]["replay"]["rows"]["rows"]) for one in saved) < 64
    assert max(len(one.segments[0]) for one in saved) == 4
    for step in (544, 320, 96):
        for later in (path for path in Path("run/checkpoints").glob("step-*") if int(path.name[5:]) > step):
            shutil.rmtree(later)
        resumed = trouper.resume("run", progress=False)
        assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)


def test_a_branch_takes_the_segments_along():
    train(job_with(), **{"stop.at_step": 320})
    branch = trouper.resume("run", "branch", progress=False)
    assert branch.weights_sha256 == train(job_with(), "whole").weights_sha256


def test_without_its_segments_it_says_so_and_can_refill():
    train(job_with(), **{"stop.at_step": 320})
    shutil.rmtree("run/checkpoints/replay")
    with pytest.raises(trouper.RunError, match=r"replay\.save=false"):
        trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    resumed = trouper.resume("run", overrides={"stop.at_step": 352, "replay.save": False}, progress=False)
    assert "refills" in resumed.inexact_reasons[0]
    assert resumed.metrics()[-1]["replay_size"] == 32
