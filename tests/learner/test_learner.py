from dataclasses import replace

import numpy as np
import pytest
from rig import Rig, small_job, task, toy

from trouper.errors import RunError

ONE_STEP = [{"name": "ppo", "epochs": 1, "minibatches": 1}, {"name": "impala", "minibatches": 1}]


@pytest.mark.parametrize("algorithm", ONE_STEP)
@pytest.mark.parametrize(
    ("env", "keys"),
    [
        ("CartPole-v1", {"network": {"activation": "relu"}}),
        ("Pendulum-v1", {"network": {"activation": "elu", "hidden": [32], "log_std": -1}}),
        ("Blackjack-v1", {"network": {"hidden": []}}),
        ("Acrobot-v1", {"normalize": {"observations": False}}),
        (toy("Sign", centre=1e12, dtype="float64"), {}),
        (toy("Strict", mask="obs", observations="nested"), {}),
        (task("Console", picture=True), {"network": {"encoder": "flat"}, "normalize": {"pixels": True}}),
    ],
)
def test_before_a_gradient_step_the_learners_probabilities_are_the_actors(algorithm, env, keys):
    rig = Rig(small_job(env, length=32, algorithm={**algorithm, "lr": 0.02}, **keys))
    for _ in range(5):
        assert abs(rig.learn()["kl"]) < 1e-7
    fragments = rig.collect()
    rig.learn()
    stale, _ = rig.learner.learn((), *fragments)
    assert stale.totals["kl"][0] > 1e-6


def test_one_shard_of_zeros_and_one_of_tens_give_the_pooled_statistics_and_a_resume_adds_nothing():
    job = small_job(toy("Counter", constant=True), shards=2, envs=4, length=25)
    rig = Rig(job)
    zeros, other = rig.collect()
    _, weights = rig.learner.learn((), zeros, replace(other, observations={"obs": other.observations["obs"] + 10}))
    resumed = Rig(job)
    resumed.learner.load(rig.learner.state(), weights)
    resumed.collect()
    for arrays in (weights.unpack(), resumed.learner.weights().unpack()):
        moments = [arrays[f"observation_moments.0.{name}"].item() for name in ("mean", "variance", "count")]
        assert moments == pytest.approx([5, 25, 200], rel=1e-12)


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_nothing_in_a_filler_step_reaches_the_weights(algorithm):
    job = small_job(toy("Counter", "NEXT_STEP", ending="terminated"), algorithm=algorithm, normalize={"rewards": True})
    clean = Rig(job).collect()
    noisy = [
        replace(
            f,
            observations={"obs": np.where(f.observations["obs"] == 3, np.float32(9), f.observations["obs"])},
            actions=np.where(f.valid, f.actions, 1 - f.actions),
            log_probs=f.log_probs - ~f.valid,
        )
        for f in clean
    ]
    assert not clean[0].valid.all()
    assert Rig(job).learner.learn((), *clean)[1].sha256() == Rig(job).learner.learn((), *noisy)[1].sha256()


def test_how_an_array_was_aligned_on_arrival_changes_nothing():
    def misaligned(array):
        memory = np.empty(array.nbytes + 128, np.uint8)
        start = -memory.ctypes.data % 64 + 8
        view = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        view[...] = array
        view.flags.writeable = False
        return view

    job = small_job("Pendulum-v1", shards=1, envs=3, length=13, network={"hidden": [33, 17]})
    first, second = Rig(job), Rig(job)
    weights = first.learner.weights()
    fragment = first.actor.collect(0, 0, weights)
    moved = second.actor.collect(0, 0, replace(weights, data=misaligned(weights.data)))
    moved = replace(
        moved, observations={"obs": misaligned(moved.observations["obs"])}, actions=misaligned(moved.actions)
    )
    assert first.learner.learn((), fragment)[1].sha256() == second.learner.learn((), moved)[1].sha256()


def test_a_non_finite_loss_is_named():
    rig = Rig(small_job(toy("Counter", reward=1e30), normalize={"values": False}))
    with pytest.raises(RunError, match=r"non-finite .*value_loss.* at step 32"):
        rig.learn()
