"""`rollout.inference: central`, whose result must not depend on which shards the server happens to serve together."""

import os
import signal
import subprocess
import threading
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from rig import (
    KUHN,
    TENSOR_CARTPOLE,
    TROUPER,
    Rig,
    environment,
    replay_job,
    rows,
    small_job,
    summary,
    task,
    toy,
    train,
    wait_until,
    write_job,
)

import trouper
from trouper.errors import WorkerLost
from trouper.rollout.central import server
from trouper.rollout.central.batching import Batcher
from trouper.rollout.central.messages import Answer, Question
from trouper.rollout.central.server import InferenceServer

CENTRAL = {"inference": "central"}
GRU = {"hidden": [16], "memory": "gru", "memory_size": 8}
PICTURES = task("Spot", shape=[36, 36, 3])
JOBS = {
    "recurrent ppo": small_job(
        toy("Strict", mask="obs", observations="nested"), 4, 3, network=GRU, algorithm={"epochs": 1}, rollout=CENTRAL
    ),
    "impala with a resnet": small_job(
        PICTURES, 4, 2, 4, algorithm="impala", network={"encoder": "resnet"}, rollout=CENTRAL | {"lag": 2}, steps=128
    ),
    "noisy dqn": replay_job("dqn", "CartPole-v1", {"noisy": True}, shards=[{"envs": 3}, {"count": 2}], rollout=CENTRAL),
}


def questions_of(rig):
    """Gives one for each shard, from the middle of a fragment."""
    return [
        Question(own.shard, 0, {name: x[2] for name, x in own.observations.items()}, None, False)
        for own in rig.collect()
    ]


@pytest.mark.parametrize("name", JOBS)
def test_a_shards_answer_is_the_same_whoever_asks_with_it(name):
    rig = Rig(JOBS[name])
    questions, batcher = questions_of(rig), Batcher(rig.plan.inference)
    batcher.add(rig.learner.weights())
    together = {answer.shard: answer for answer in batcher.answer(questions)}
    assert len({answer.scores.tobytes() for answer in together.values()}) > 1
    for some in (some for count in (1, 2) for some in combinations(reversed(questions), count)):
        (batcher := Batcher(rig.plan.inference)).add(rig.learner.weights())
        for answer in batcher.answer(some):
            np.testing.assert_equal(answer, together[answer.shard])


@pytest.mark.parametrize(
    "job",
    [
        JOBS["recurrent ppo"],
        small_job("Pendulum-v1", 3, network={"head": "own_networks:Normal"}, rollout=CENTRAL),
        small_job("CartPole-v1", [{}, {"env": TENSOR_CARTPOLE}, {}], algorithm="impala", rollout=CENTRAL),
    ],
)
def test_it_learns_what_actors_would_up_to_rounding(job):
    train(job, "central", steps=96)
    train(job, "actors", steps=96, **{"rollout.inference": "actors"})
    central, actors = (trouper.load_policy(run).saved.weights.unpack() for run in ("central", "actors"))
    for name, array in actors.items():
        np.testing.assert_allclose(central[name], array, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("body", "groups"), [("Gated", 2), ("Experts", 4), ("Shifting", 4)])
def test_shards_share_no_batch_if_its_rows_could_change_each_others_rounding(body, groups, caplog):
    plan = Rig(small_job("CartPole-v1", 4, network={"body": f"own_networks:{body}"}, rollout=CENTRAL)).plan
    assert (len(plan.inference.groups), "each shard on its own" in caplog.text) == (groups, groups == 4)


def test_each_step_of_a_group_is_one_forward_pass(monkeypatch):
    from trouper.networks.acting import ActingPolicy

    sizes, step = [], ActingPolicy.step
    monkeypatch.setattr(ActingPolicy, "step", lambda *args: sizes.append(len(args[2])) or step(*args))
    train(small_job(toy("Counter"), 5, 2, 8, rollout=CENTRAL, steps=160))
    assert sizes == [6, 4] * 16


@pytest.mark.parametrize("name", JOBS)
def test_a_resume_changes_nothing(name):
    train(JOBS[name], **{"stop.at_step": 64})
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(JOBS[name], "whole").weights_sha256, True)


def test_an_env_that_raises_once_changes_nothing():
    result = train(small_job(toy("Faulty", fault="raise", heals=True), 4, rollout=CENTRAL, steps=512))
    calm = train(small_job(toy("Faulty", fault=None), 4, rollout=CENTRAL, steps=512), "calm")
    assert (result.weights_sha256, result.restarts) == (calm.weights_sha256, 1)


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_0_1_and_2_actors_give_the_same_weights(name):
    assert len({train(JOBS[name], str(n), **{"resources.actors": n}).weights_sha256 for n in range(3)}) == 1


@pytest.mark.long
def test_a_killed_actor_and_a_killed_server_change_nothing():
    job = small_job("CartPole-v1", 4, algorithm="impala", rollout=CENTRAL, steps=12_000)
    words = ["train", write_job(job), "resources.actors=2", "checkpoint.every_steps=1000", "--out", "run"]

    def events(kind):
        return [event for event in rows("run", "events") if event["event"] == kind]

    with subprocess.Popen([*TROUPER, *words], env=environment()) as process:
        try:
            for role in ("actor", "inference"):
                saved = len(events("checkpoint"))
                wait_until(lambda saved=saved: len(events("checkpoint")) > saved + 1)
                os.kill([event["pid"] for event in events("started") if event["role"] == role][-1], signal.SIGKILL)
            assert process.wait(timeout=300) == 0
        finally:
            process.kill()
    assert [event["remedy"].split()[0] for event in events("lost")] == ["replacing", "going"]
    assert (summary("run")["weights_sha256"], summary("run")["exact"]) == (train(job, "calm").weights_sha256, True)


@pytest.fixture
def served():
    rig = Rig(JOBS["recurrent ppo"])
    endpoint = (own := InferenceServer(rig.plan.inference)).open("127.0.0.1")
    own.load(rig.learner.weights())
    yield own, endpoint, rig
    own.close()


def test_the_server_answers_no_one_without_its_key(served):
    _, endpoint, rig = served
    with pytest.raises(WorkerLost, match="can't reach the inference server"):
        replace(endpoint, key=b"guess").connect()
    (link := endpoint.connect()).send(questions_of(rig)[3])
    assert link.receive().shard == 3
    assert repr(endpoint.key) not in repr(endpoint)


def test_a_shard_that_hangs_holds_up_its_group_only_once(served, monkeypatch):
    _, endpoint, rig = served
    hanging, working, (first, second, *_) = endpoint.connect(), endpoint.connect(), questions_of(rig)
    for link, question in ((hanging, first), (working, second)):
        link.send(question)
        assert link.receive().shard == question.shard
    monkeypatch.setattr(server, "_PATIENCE_SECONDS", 1e6)
    working.send(second)
    assert working.receive().shard == 1


def test_an_actor_that_does_not_read_a_large_answer_holds_up_no_other(served, monkeypatch):
    _, endpoint, rig = served
    is_served = threading.Event()

    def answer(batcher, questions):
        is_served.set()
        return [Answer(own.shard, np.zeros(1), np.zeros(2**25, np.uint8)) for own in questions]

    monkeypatch.setattr(Batcher, "answer", answer)
    busy, working, questions = endpoint.connect(), endpoint.connect(), questions_of(rig)
    busy.send(questions[0])
    assert is_served.wait(60)
    working.send(questions[2])
    assert working.receive().shard == 2


def test_a_question_waits_for_its_version_of_the_weights(served):
    own, endpoint, rig = served
    link, (first, _, third, _) = endpoint.connect(), questions_of(rig)
    link.send(first._replace(version=1))
    link.send(third)
    assert link.receive().shard == 2
    own.load(replace(rig.learner.weights(), version=1))
    assert link.receive().shard == 0


def test_a_policy_that_raises_in_the_server_fails_the_actors_call(served):
    _, endpoint, rig = served
    (link := endpoint.connect()).send(questions_of(rig)[0]._replace(observations={}))
    with pytest.raises(trouper.RunError, match="the inference server, acting: the policy raised"):
        link.receive()


@pytest.mark.parametrize(("env", "reason"), [(KUHN, "several agents"), (TENSOR_CARTPOLE, "for envs on a CPU")])
def test_a_job_that_it_cannot_serve_is_refused(env, reason):
    with pytest.raises(trouper.JobError, match=rf"rollout\.inference: central .*{reason}"):
        train(small_job(env, rollout=CENTRAL))
