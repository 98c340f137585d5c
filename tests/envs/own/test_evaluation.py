"""Evaluation gives what a loop over one env gives."""

from functools import partial

import pytest
from rig import MODES, command, rows, small_job, summary, toy, train, write_job

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.storage.run_folder import RunFolder

user = partial(toy, module="user_envs")


@pytest.mark.parametrize("env", [user("Windows"), user("PairWindows"), *(user("Windows", mode) for mode in MODES)])
def test_episodes_are_played_in_turn_with_one_reset_each(env):
    assert train(small_job(env, evaluation={"episodes": 20})).eval_return == pytest.approx(9.5)
    assert evaluate_run("run", ["evaluation.episodes=4"]).mean_return == pytest.approx(1.5)
    assert evaluate_run("run", ["evaluation.episodes=5", "evaluation.envs=3"]).mean_return == pytest.approx(0.4)


@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP"])
def test_info_and_successes_are_logged_and_an_episode_that_reports_none_is_a_failure(mode):
    train(small_job(user("Windows", mode), 1, 1, 120, steps=1, evaluation={"episodes": 8}, tracking={"info": ["time"]}))
    expected = {"eval_info/time": 3, "eval_final_info/time": 5, "eval_success_rate": 0.25, "success_rate": 0.25}
    assert rows("run")[-1].items() >= expected.items()


def test_an_env_that_reports_no_success_has_no_rate():
    train(small_job(user("Guess"), evaluation=True))
    assert not [name for name in rows("run")[-1] if "success" in name or "endings" in name]


def test_held_out_data_is_scored_in_training_and_afterwards():
    job = small_job(
        user("Windows", offset=0, ending=True), evaluation={"episodes": 1, "env": {"kwargs": {"offset": 50}}}
    )
    result = train(job)
    assert (result.eval_return, evaluate_run("run").mean_return, result.mean_return < 15) == (50, 50, True)
    assert evaluate_run("run", ["env.kwargs.offset=5"]).mean_return == 5
    assert evaluate_run("run", ["evaluation.env=null"]).mean_return == 0
    assert evaluate_run("run", ["evaluation.env={factory: user_envs:Tensors}"]).mean_return == 2.5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"evaluation.env": "CartPole-v1"}, "one policy can't serve both"),
        ({"evaluation.env.kwargs.ofset": 1}, "ofset"),
        ({"evaluation.env": {"id": "a", "factory": "b:c"}}, "evaluation.*either an id"),
        ({"stop.eval_return": 1, "evaluation": False}, "stop.eval_return needs it"),
    ],
)
def test_an_evaluation_that_could_not_work_is_refused_before_training(keys, message):
    with pytest.raises(trouper.JobError, match=message):
        train(small_job(user("Windows")), **keys)


def test_a_run_stops_at_an_evaluated_return_and_shows_it():
    job = small_job(user("Windows"), steps=9000, stop={"eval_return": 9}, evaluation={"every_steps": 64})
    done = command("train", write_job(job), "--out", "run")
    assert summary("run").items() >= {"reason": "eval_return", "env_steps": 64, "eval_return": 9.5}.items()
    assert ("eval_return 9.5 after 64 steps" in done.stdout, "| eval_return 9.5 |" in done.stderr) == (True, True)
    assert trouper.resume("run", overrides={"stop.eval_return": 10, "steps": 96}, progress=False).reason == "steps"


def test_the_best_checkpoint_is_never_chosen_across_settings():
    def best_after(**overrides):
        trouper.resume("run", overrides=overrides, progress=False)
        return RunFolder("run").checkpoints.policy("best").env_steps

    train(small_job(user("Windows"), steps=64, evaluation={"episodes": 20}))
    assert best_after(steps=96, evaluation=False) == 64
    assert best_after(steps=128, evaluation={"episodes": 2}) == 128


def test_episodes_that_are_cut_are_reported(caplog):
    train(small_job(user("Windows", ending=False), evaluation={"episodes": 3, "max_length": 10}))
    assert rows("run")[-1].items() >= {"eval_unfinished": 3, "eval_length": 10}.items()
    assert "3 episodes were still going after 10 steps" in caplog.text
