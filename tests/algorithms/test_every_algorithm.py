"""What each algorithm promises: equal weights on any number of actors, exact resumes, forks and export."""

import os
from pathlib import Path

import numpy as np
import pytest
from every_algorithm import BITS, JOBS, PENDULUM, RND, SPLIT, prepared, recurrent
from rig import KUHN, TENSOR_PENDULUM, Rig, replay_job, small_job, timeless_rows, toy, train

import trouper
from trouper.algorithms import Schedule
from trouper.algorithms.configs import ALGORITHMS
from trouper.algorithms.forking import fork
from trouper.api.training import check
from trouper.networks.policies import acting_policy

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.mark.parametrize("name", JOBS)
def test_a_fork_resumes_to_its_originals_weights_with_its_update_compiled(name, monkeypatch, caplog):
    job = prepared(name, monkeypatch)
    original, own = train(job, "original"), fork(job["algorithm"].get("name", "ppo"), Path("mine.py"))
    train(job, **{"algorithm.name": own, "stop.at_step": 128})
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert (resumed.weights_sha256, resumed.inexact_reasons) == (original.weights_sha256, [])
    assert timeless_rows("run") == timeless_rows("original")
    assert not caplog.text


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.long
def test_two_actors_give_the_weights_of_none_and_the_graph_acts_as_the_policy(name, monkeypatch):
    import onnxruntime

    job = prepared(name, monkeypatch)
    assert train(job, "2", **{"resources.actors": 2}).weights_sha256 == train(job).weights_sha256

    trouper.export("run", "policy.onnx")
    session, saved = onnxruntime.InferenceSession("policy.onnx"), trouper.load_policy("run")
    policy = acting_policy(saved.model_config, saved.saved.weights)
    live = job if "dataset" not in job else small_job(PENDULUM)
    observations, names = Rig(live).collect()[0].observations, [own.name for own in session.get_inputs()]
    memory = graph_memory = policy.blank_memory(2)
    for t in range(8):
        now = {key: values[t] for key, values in observations.items()}
        scores, memory = policy.step(now, memory)
        given = now | {"memory": graph_memory}
        actions, *rest = session.run(None, {key: given[key] for key in names})
        graph_memory = rest[0] if rest else memory
        np.testing.assert_allclose(actions, saved.saved.spaces.action.to_env(policy.head().best(scores)), atol=1e-4)


@pytest.mark.parametrize("name", ["ppg", "tqc", "flashsac", "r2d2 with a teacher", "dt"])
def test_two_learners_resume_exactly(name, monkeypatch):
    job = prepared(name, monkeypatch) | {"resources": {"actors": 0, "learners": 2}}
    train(job, **{"stop.at_step": 128})
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "whole").weights_sha256, True)


@pytest.mark.parametrize(
    "job",
    [
        replay_job("tqc", TENSOR_PENDULUM, network=recurrent("gru"), exploration={"noise_correlation": 0.9}),
        small_job(KUHN, algorithm="pqn", exploration=RND),
        small_job(KUHN, algorithm={"name": "ppg", "policy_rounds": 3, "auxiliary_epochs": 1}),
        replay_job("dqn", BITS | {"isolated": True}, replay={"hindsight": {"strategy": "episode"}}),
    ],
    ids=["tensor env", "pqn's agents", "ppg's agents", "isolated goals"],
)
def test_other_kinds_of_env_resume_exactly(job):
    train(job, **{"stop.at_step": 128})
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "whole").weights_sha256, True)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (small_job(PENDULUM, algorithm="pqn"), "pqn needs Discrete actions"),
        (replay_job("tqc", "CartPole-v1"), "tqc needs Box actions"),
        (replay_job("crossq", PENDULUM, network=recurrent("gru")), "trains no recurrent policy"),
        (replay_job("sac", PENDULUM, {"sampled_critics": 3}), "can't be more than critics"),
        (replay_job("dqn", BITS, {"quantiles": 4, "distributional": True}), "choose one"),
        (replay_job("dqn", BITS, {"noisy": True}, network={"body": "residual"}), "needs network.body: mlp"),
        (replay_job("dqn", BITS, replay={"hindsight": True, "n_step": 3}), "needs replay.n_step: 1"),
        (replay_job("dqn", BITS, replay={"hindsight": True}, normalize={"reward_clip": 1}), "a clipped reward"),
        (replay_job("sac", PENDULUM, {"dropout": 0.1}, network={"body": "residual"}), "algorithm.dropout needs"),
        (replay_job("dqn", "CartPole-v1", replay={"hindsight": True}), "achieved_goal and desired_goal"),
        (replay_job("dqn", BITS, replay={"burn_in": 4}), "is for a recurrent policy"),
        (small_job("CartPole-v1", exploration={"noise_correlation": 0.5}), "needs Box actions"),
        (small_job("CartPole-v1", network={"encoder": "attention"}), "a row of features for each entity"),
        (
            small_job("CartPole-v1", network={"memory": "transformer", "memory_size": 6}),
            "multiple of transformer.heads",
        ),
        (small_job(toy("Largest", module="entity_envs")), "env.max_entities=16"),
        (small_job(toy("Largest", module="entity_envs") | {"max_entities": 1}), "env.max_entities is 1; raise that"),
        (small_job("CartPole-v1", algorithm="redq"), "the recipe redq-pendulum"),
        (replay_job("distill", SPLIT), "algorithm.teacher=runs/teacher"),
        (replay_job("distill", SPLIT, {"teacher": "nowhere"}), "algorithm.teacher: .*nowhere"),
        (replay_job("dt", PENDULUM), "name one, as in dataset="),
    ],
)
def test_a_job_that_could_not_work_is_refused(job, message):
    with pytest.raises(trouper.JobError, match=message):
        check(job)


def test_a_teacher_must_fit_and_a_resume_notices_another():
    train(small_job(SPLIT), "teacher")
    for env, message in ((PENDULUM, "its actions are other"), ("CartPole-v1", r"needs observation\['position']")):
        with pytest.raises(trouper.JobError, match=message):
            check(replay_job("distill", env, {"teacher": "teacher"}))
    train(JOBS["distill"], steps=128)
    Path("teacher").rename("first")
    train(small_job(SPLIT, seed=1), "teacher")
    assert "teacher's run has changed" in trouper.resume("run", overrides={"steps": 256}).inexact_reasons[0]
    Path("teacher").rename("second")
    assert trouper.evaluate("run", episodes=1).episodes == 1


def test_a_run_starts_from_another_algorithms_policy_and_from_the_critics_that_fit(caplog):
    first = train(replay_job("sac", PENDULUM, {"layer_norm": True}), "first")
    train(replay_job("tqc", PENDULUM, {"lr": 0}, network={"init_from": "first"}))
    assert "critics have other layers" in caplog.text
    ours, theirs = (trouper.load_policy(run).saved.weights.unpack()["policy.0.weight"] for run in ("run", first))
    np.testing.assert_array_equal(ours, theirs)
    train(small_job("CartPole-v1", algorithm="pqn", network={"hidden": [32, 32]}), "pqn")
    with pytest.raises(trouper.JobError, match=r"algorithm\.duelling was False"):
        check(replay_job("dqn", "CartPole-v1", network={"init_from": "pqn"}))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_default_schedule_spans_the_run_so_more_steps_give_what_a_longer_run_would(name):
    schedules = [own for _, own in ALGORITHMS[name]() if isinstance(own, Schedule)]
    assert schedules
    assert all(own.constant or own.steps for own in schedules)
