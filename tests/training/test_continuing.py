"""`continue_from`, `stop.at_step`, and resuming into another folder."""

import shutil
from pathlib import Path

import pytest
from rig import KUHN, replay_job, small_job, timeless_rows, train

import trouper
from trouper.training.resuming import retunable

JOBS = {
    "ppo": small_job("CartPole-v1", algorithm={"lr": {"start": 1e-2, "end": 0}}),
    "dqn": replay_job("dqn", "CartPole-v1", replay={"prioritized": True}),
    "league": small_job(KUHN, league={"scheme": "alphastar", "snapshot_every_steps": 64}),
    "average": small_job(KUHN, league={}),
}


@pytest.mark.parametrize("name", JOBS)
def test_an_unchanged_continuation_is_the_whole_run_and_needs_its_parent_no_more(name):
    job = JOBS[name]
    assert train(job, "first", **{"stop.at_step": 96}).reason == "at_step"
    train(job, "second", continue_from="first", **{"stop.at_step": 160})
    shutil.rmtree("first")
    result = trouper.resume("second", overrides={"stop": {}}, progress=False)
    assert (result.weights_sha256, result.exact) == (train(job, "whole").weights_sha256, True)
    for own, other in zip(timeless_rows("second"), timeless_rows("whole"), strict=True):
        assert own.items() >= other.items()  # A league is evaluated wherever it stops.


OTHERS = {
    "lr": 0.01,
    "gamma": 0.5,
    "max_grad_norm": 1e-3,
    "entropy_weight": 1,
    "value_weight": 9,
    "minibatches": 2,
    "epochs": 1,
    "gae_lambda": 0.1,
    "clip": 1e-4,
    "value_clip": 1e-4,
    "normalize_advantages": False,
    "target_kl": 1e-12,
    "bounds_weight": 1,
    "barrier_weight": 1,
    "vtrace_lambda": 0.1,
    "rho_clip": 0.5,
    "c_clip": 0.5,
    "batch_size": 8,
    "tau": 0.5,
    "target_interval": 3,
    "target_entropy": 0.6,
    "policy_delay": 3,
    "epsilon": 0.1,
    "exploration_noise": 1,
    "target_noise": 1,
    "target_noise_clip": 0.01,
    "expectile": 0.9,
    "advantage_scale": 0.1,
    "max_weight": 0.1,
    "critic_lr": 0.1,
    "weight_decay": 0.5,
    "adam_betas": [0.5, 0.9],
    "adam_epsilon": 0.1,
    "sampled_critics": 1,
    "policy_value": "mean",
    "teacher_weight": 0,
    "teacher_temperature": 0.1,
}


@pytest.mark.parametrize("name", ["ppo", "impala", "dqn", "sac", "td3", "iql"])
@pytest.mark.long_after_the_first
def test_each_key_that_may_be_retuned_takes_effect(name):
    env = "Pendulum-v1" if name in ("sac", "td3") else "CartPole-v1"
    job = small_job(env, algorithm={"name": name}) if name in ("ppo", "impala") else replay_job(name, env)
    job |= {"tracking": {"tensorboard": False}, "steps": 160}
    if name == "dqn":
        job["algorithm"]["teacher"] = str(train(small_job(env), "teacher").path)
    train(job, "first", **{"stop.at_step": 64})
    before, unchanged = Path("first/summary.json").read_text(), train(job, "whole").weights_sha256
    for key in set(retunable(trouper.Job(**job))) - {
        "algorithm.bounds_weight",
        "algorithm.rpo_alpha",
    }:  # for Box actions
        branch = trouper.resume("first", key, overrides={key: OTHERS[key.split(".")[1]]}, progress=False)
        assert branch.env_steps >= 160
        assert branch.weights_sha256 != unchanged, key
    assert Path("first/summary.json").read_text() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network.hidden": [8]}, "continue_from can't change network.hidden"),
        ({"seed": 4}, "continue_from can't change seed"),
        ({"steps": 64}, "is past this job's end; raise steps"),
        ({"continue_from": "nowhere"}, "continue_from: .*nowhere"),
        ({"continue_from": "job:123"}, "is for a submitted job"),
    ],
)
def test_what_cannot_go_on_is_refused(changes, message):
    train(job := small_job("CartPole-v1"), "first", **{"stop.at_step": 64})
    with pytest.raises(trouper.JobError, match=message):
        train(job, **{"continue_from": "first"} | changes)
    assert not Path("run").exists()
