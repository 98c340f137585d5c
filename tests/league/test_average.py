"""A league's average policy."""

import os
import signal

import numpy as np
import pytest
import torch
from rig import KUHN, SPREAD, replay_job, rows, small_job, train

import trouper
from trouper.api.training import check
from trouper.storage.run_folder import RunFolder

AVERAGE = {"average": True}
STATE = np.eye(11, dtype=np.float32)[[0, 2]].sum(0)  # The first player holds the jack.


class Swings:
    """It bets with a probability of 0.5 for 200 rounds, and then of 0.02. Its critic always gives 3."""

    def __init__(self, model):
        self.model, self.rounds = model, 0

    @torch.no_grad()
    def update(self, rollout):
        self.rounds += 1
        *_, weight, bias = self.model.policy.parameters()
        weight.zero_()
        bias.copy_(torch.tensor([0.5, 0.5] if self.rounds <= 200 else [0.98, 0.02]).log())
        list(self.model.critic.parameters())[-1].fill_(3)


@pytest.mark.parametrize("network", [{}, {"encoder": "own_code:Habits"}], ids=["flat", "an encoder with weights"])
def test_it_averages_probabilities_by_the_square_of_the_round(network):
    train(
        small_job(KUHN, 1, 8, 4, steps=32 * 252, league=AVERAGE, algorithm=Swings, network={"hidden": [8], **network})
    )
    policy, early = trouper.load_policy("run"), (200 / 235) ** 3  # The student's smoothing delays it by 17 rounds.
    expected = early * 0.5 + (1 - early) * 0.02  # That is 0.32, where the mean of the logits would give 0.18.
    assert policy.probabilities(STATE, mask=[1, 1])[1] == pytest.approx(expected, abs=0.03)
    assert policy.value(STATE) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(
    "keys",
    [{}, {"resources": {"actors": 0, "learners": 2}}, {"env": {**SPREAD, "kwargs": {"n_agents": 2}}}],
    ids=["kuhn", "two learners", "box actions"],
)
@pytest.mark.long_after_the_first
def test_it_resumes_exactly(keys):
    job = small_job(KUHN, 2, 2, 4, league={}, network={"hidden": [8]}, steps=16 * 270) | keys
    job["algorithm"] = {"epochs": 1, "minibatches": 1}
    train(job, steps=16 * 259)  # by when the snapshots have been thinned
    resumed = trouper.resume("run", overrides={"steps": job["steps"]}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "whole").weights_sha256, True)


def kill_an_actor(run):
    if run.env_steps == 640:
        os.kill([own["pid"] for own in rows("killed", "events") if own.get("role") == "actor"][-1], signal.SIGKILL)


@pytest.mark.long
def test_two_actors_give_the_weights_of_none_after_the_loss_of_one():
    job = small_job(KUHN, league={}, steps=1280, rollout={"lag": 1})
    killed = train(job, "killed", callbacks=[kill_an_actor], **{"resources.actors": 2})
    assert (killed.weights_sha256, killed.exact, killed.restarts) == (train(job).weights_sha256, True, 1)


def test_it_is_what_is_loaded_and_scored():
    train(small_job(KUHN, league={}, steps=1000))
    weights, loaded = RunFolder("run").checkpoints.policy(None).weights, trouper.load_policy("run").saved.weights
    assert loaded.sha256() == weights.part("average/player/").sha256() != weights.part("main/player/").sha256()
    train(small_job(KUHN, league={"average": False}, steps=1000), "last")
    assert trouper.load_policy("last").saved.weights.sha256() == weights.part("main/player/").sha256()
    assert trouper.load_policy("run", "main").saved.weights.sha256() == weights.part("main/player/").sha256()
    assert rows("run")[-1]["exploitability"] != rows("last")[-1]["exploitability"]


def test_a_policy_that_has_not_moved_yet_is_its_own_average():
    train(small_job(KUHN, length=1, steps=1, league={}, policies="separate"))
    weights = RunFolder("run").checkpoints.policy(None).weights
    assert trouper.load_policy("run", "player_1").saved.weights.sha256() == weights.part("main/player_1/").sha256()


def test_it_begins_as_a_warm_starts_policy():
    train(small_job(KUHN, league={}, steps=2000), "origin")
    train(small_job(KUHN, league={}, steps=1, algorithm={"lr": 0}, network={"init_from": "origin"}))
    assert rows("run")[-1]["exploitability"] == pytest.approx(rows("origin")[-1]["exploitability"], abs=1e-6)


@pytest.mark.parametrize(
    "job", [replay_job("dqn", KUHN, league=AVERAGE), small_job(KUHN, league=AVERAGE, network={"memory": "gru"})]
)
def test_what_cannot_be_averaged_is_refused(job):
    with pytest.raises(trouper.JobError, match=r"league\.average needs"):
        check(job)
