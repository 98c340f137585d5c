"""Several learners, as threads. tests/system holds them to the same bits on Gloo."""

from functools import partial

import numpy as np
import pytest
import torch
from rig import TENSOR_PENDULUM, Rig, replay_job, small_job, timeless_rows, toy, train

import trouper
from trouper.batches.sampler import sample_envs, sample_steps
from trouper.experience import share_out

UNEVEN = [{"envs": 5}, {"envs": 2}, {"envs": 6}]
NORMALISED = {"normalize": {"rewards": True}}
SHORT = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 5}}
JOBS = {
    "ppo": small_job("CartPole-v1", UNEVEN, length=13, **NORMALISED),
    "steered ppo": small_job(SHORT, UNEVEN, algorithm={"epochs": 3, "adaptive_kl": 1e-3, "target_kl": 2e-3}),
    "recurrent ppo": small_job(SHORT, UNEVEN, algorithm={"epochs": 2, "minibatches": 3}, network={"memory": "gru"}),
    "impala": small_job(toy("Wanderer", "NEXT_STEP"), UNEVEN, algorithm="impala", **NORMALISED),
    "sac": replay_job("sac", SHORT, {"updates_per_step": 0.05}, shards=UNEVEN, replay={"prioritized": True}),
    "td3": replay_job("td3", TENSOR_PENDULUM, {"updates_per_step": 0.05}, shards=UNEVEN, **NORMALISED),
    "dqn": replay_job("dqn", "CartPole-v1", {"updates_per_step": 0.05}, shards=UNEVEN, replay={"shards": 2}),
}


@pytest.mark.parametrize("learners", [2, 3])
@pytest.mark.parametrize("name", JOBS)
def test_learners_stay_identical_and_match_one_learner_on_the_same_data(name, learners):
    one, team = Rig(JOBS[name]), Rig({**JOBS[name], "resources": {"actors": 0, "learners": learners}})
    for _ in range(3):
        fragments = one.collect()
        assert team.learn(fragments) == pytest.approx(one.learn(fragments), rel=1e-3, abs=1e-5)
        assert len({member.digest() for member in team.learner.members}) == 1
        torch.testing.assert_close(team.learner.weights().unpack(), one.learner.weights().unpack(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("envs", "length", "parts", "learners"), [(3, 65, 4, 3), (13, 1, 3, 2), (8, 4, 4, 2), (9, 2, 1, 4)]
)
def test_each_epoch_samples_every_row_once_and_alike_for_any_team(envs, length, parts, learners):
    def sampled(own, by_env):
        torch.manual_seed(0)
        sample = partial(sample_envs, own, envs) if by_env else partial(sample_steps, own, envs, length)
        epochs = [torch.stack(rows) for rows in zip(*(sample(parts, "cpu") for _ in range(9)), strict=True)]
        return [(rows if by_env else rows // len(own) * envs + rows % len(own)) + own.start for rows in epochs]

    for by_env in (False, True)[: 1 + (envs >= parts * learners)]:
        whole = sampled(range(envs), by_env)
        assert (torch.cat(whole, 1).sort().values == torch.arange(envs * (1 if by_env else length))).all()
        assert np.ptp([part.shape[1] for part in whole]) <= 1
        if parts > 1 and (by_env or length > 1):
            assert len({tuple(epoch) for epoch in whole[0].sort().values.tolist()}) > 1
        pieces = [sampled(own, by_env) for own in share_out(envs, learners, parts if by_env else 1)]
        assert all(torch.equal(torch.cat(own, 1), part) for part, *own in zip(whole, *pieces, strict=True))


@pytest.mark.parametrize("name", ["steered ppo", "sac"])
def test_a_team_resumes_exactly_and_counts_as_one_learner_does(name):
    job = {**JOBS[name], "steps": 400, "resources": {"actors": 0, "learners": 2}}
    straight = train(job, "straight")
    train(job, steps=200)
    assert trouper.resume("run", overrides={"steps": 400}, progress=False).weights_sha256 == straight.weights_sha256
    assert timeless_rows("run") == timeless_rows("straight")
    alone = trouper.resume("run", overrides={"steps": 500, "resources.learners": 1}, progress=False)
    assert "resources.learners went from 2 to 1" in alone.inexact_reasons[0]
    assert alone.episodes == 13 * 8


def test_a_failure_in_one_learner_ends_them_all():
    team = Rig(small_job("CartPole-v1", resources={"actors": 0, "learners": 2}))

    def fail(*args):
        raise trouper.RunError("only the second")

    team.learner.members[1].algorithm.update = fail
    with pytest.raises(trouper.RunError, match="only the second"):
        team.learn()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (small_job("CartPole-v1", 1, 1), "can't share a round of 1 envs"),
        (small_job("CartPole-v1", algorithm={"name": "impala", "minibatches": 4}), "only 2 envs for each learner"),
        (small_job("CartPole-v1", algorithm="own_code:Jitter"), "takes its own gradient steps"),
        (replay_job("dqn", "CartPole-v1", {"batch_size": 1}), "each of the 2 learners a sample"),
        (replay_job("dqn", "CartPole-v1", replay={"on_device": True}), "replay.on_device needs"),
    ],
)
def test_what_cannot_be_shared_is_refused(job, message):
    with pytest.raises(trouper.JobError, match=message):
        train(job, **{"resources.learners": 2})
