"""What an env keeps between episodes survives a resume, a lost actor and a branch."""

from functools import partial
from pathlib import Path

import pytest
from rig import MODES, small_job, timeless_rows, toy, train

import trouper
from trouper.envs import action_log
from trouper.envs.state import keeper

user = partial(toy, module="user_envs")
FORMS = {
    "env": user("wrapped", inner="Curriculum", wrappers=["DiesOnce"]),
    "wrapper": user("wrapped", wrappers=["LateChange", "RecordEpisodeStatistics", "DiesOnce"]),
    "parallel": user("Pair"),
    "turns": user("pair_in_turns"),
    **{mode: user("wrapped", mode, inner="Curriculum", wrappers=["LateChange", "DiesOnce"]) for mode in MODES},
    "state_dict": user("wrapped", wrappers=["SavingItself", "DiesOnce"]),
    "iterator": user("wrapped", wrappers=["Iterating", "DiesOnce"]),
    "module": user("wrapped", wrappers=["CountingInItsModule", "DiesOnce"]),
    "module's list": user("wrapped", wrappers=["ListingInItsModule", "DiesOnce"]),
}


@pytest.fixture
def saving_often(monkeypatch):
    """At each episode's start, and with a log too short to replay a whole run."""
    monkeypatch.setattr(keeper, "PAUSE_FACTOR", 0)
    monkeypatch.setattr(action_log, "MOST_STEPS", 30)


def resumed(job):
    train(job, **{"stop.at_step": 300})
    return trouper.resume("run", overrides={"stop.at_step": None}, progress=False)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "iterator"])
def test_a_resume_from_a_saved_state_equals_the_straight_run(form, saving_often):
    job = small_job(FORMS[form], steps=900)
    result, straight = resumed(job), train(job, "straight")
    assert (result.weights_sha256, result.inexact_reasons) == (straight.weights_sha256, [])
    assert timeless_rows("run") == timeless_rows("straight")


@pytest.mark.parametrize("form", ["env", "parallel", "SAME_STEP", "iterator"])
def test_a_resume_by_replaying_many_episodes_does_too(form, monkeypatch):
    monkeypatch.setattr(keeper, "PAUSE_FACTOR", 0 if form == "iterator" else 10**9)
    job = small_job(FORMS[form], steps=900)
    result = resumed(job)
    assert (result.weights_sha256, result.exact) == (train(job, "straight").weights_sha256, True)


@pytest.mark.parametrize("form", ["wrapper", "parallel", "NEXT_STEP", "state_dict"])
def test_a_killed_actor_changes_nothing(form):
    job = small_job(FORMS[form], steps=900)
    straight = train(job, "straight")
    Path("fuse").touch()
    result = train(job, **{"resources.actors": 2})
    assert (result.weights_sha256, result.restarts, result.exact) == (straight.weights_sha256, 1, True)


def test_a_branch_takes_the_state_along_as_a_populations_next_generation_does(saving_often):
    job = small_job(FORMS["env"], steps=900)
    train(job, "parent", **{"stop.at_step": 300})
    assert train(job, continue_from="parent").weights_sha256 == train(job, "straight").weights_sha256


def test_state_that_is_lost_is_named(saving_often):
    (reason,) = resumed(small_job(FORMS["iterator"], steps=400)).inexact_reasons
    assert "env.env.counter (a count) could not be restored" in reason


def test_envs_in_a_vector_envs_own_processes_are_lost_aloud_once_their_steps_are_too_many(saving_often):
    (reason,) = resumed(small_job(user("Curriculum", "NEXT_STEP", processes=True), 1, steps=400)).inexact_reasons
    assert "too many to replay, and the state behind env." in reason


def test_an_episode_that_is_too_long_to_replay_restarts_with_the_envs_state(saving_often):
    result = resumed(small_job(user("wrapped", length=10**6, wrappers=["DiesOnce"]), steps=400))
    assert "too long to replay" in result.inexact_reasons[0]


def test_a_checkpoint_holds_no_copy_of_a_constant_table(saving_often):
    job = small_job(user("Table"), 1, steps=400)
    assert resumed(job).weights_sha256 == train(job, "straight").weights_sha256
    assert sum(file.stat().st_size for file in Path("run/checkpoints").rglob("*.*")) < 10**6


@pytest.mark.parametrize("mode", [None, "NEXT_STEP"])
@pytest.mark.parametrize(("wrapper", "key"), [("NormalizeObservation", "observations"), ("NormalizeReward", "rewards")])
def test_a_normalising_wrapper_is_refused_with_the_key_to_use(wrapper, key, mode):
    with pytest.raises(trouper.JobError, match=f"{wrapper}.*set normalize.{key}: true"):
        train(small_job(user("wrapped", mode, wrappers=[wrapper, "LateChange"])))
