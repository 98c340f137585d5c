from functools import partial

import numpy as np
import pytest
from rig import MODES, Rig, replay_job, rows, small_job, toy, train

import trouper
from trouper.storage.run_folder import RunFolder

user = partial(toy, module="user_envs")


@pytest.mark.parametrize(
    "env",
    [
        *(user("DoorsWithAMethod", mode) for mode in (None, *MODES)),
        *(user("Doors", mode, in_info=True) for mode in (None, *MODES)),
        user("wrapped", inner="Doors", wrappers=["MaskingWrapper", "LateChange"]),
        user("PairWithAMethod"),
    ],
)
def test_a_mask_is_obeyed_wherever_it_comes_from(env):
    """These envs raise on an illegal action."""
    result = train(small_job(env, evaluation={"deterministic": False}))
    assert (result.status, result.restarts) == ("succeeded", 0)


def test_a_replay_keeps_a_methods_masks():
    assert train(replay_job("dqn", user("DoorsWithAMethod"), evaluation=True)).restarts == 0


def test_a_mask_that_first_comes_long_after_the_start_stops_the_run():
    with pytest.raises(trouper.RunError, match="first action_mask long after its start"):
        train(small_job(user("Doors", in_info=True, since=50)))


@pytest.mark.parametrize("isolated", [False, True])
def test_tensors_work_as_rewards_and_in_info(isolated):
    train(small_job(user("Tensors") | {"isolated": isolated}, 1, 1, steps=16, tracking={"info": True}))
    assert (rows("run")[-1]["episode_return"], rows("run")[-1]["info/cost"]) == (2.5, 3)


@pytest.mark.parametrize(("how", "message"), [("paid", "pays a after"), ("cut", "a is truncated and stays")])
def test_what_cannot_be_credited_is_refused(how, message):
    with pytest.raises(trouper.JobError, match=message):
        train(small_job(user("Leaving", how=how)))


def test_an_agent_that_respawns_in_the_step_that_ends_it_has_two_lives():
    (play,) = Rig(small_job(user("Leaving", how="respawn"), 1, 1, 6, policies="separate")).collect()
    endings = {name: fragment.terminated[:, 0].tolist() for (_, name), fragment in play.fragments.items()}
    assert endings == {"a": [True, False, True] * 2, "b": [False, False, True] * 2}


@pytest.mark.parametrize(
    ("kwargs", "low", "high"),
    [
        ({"reward": 300}, 0, 3000),  # truncated, so it could go on for ever
        ({"reward": -1e-3}, -1e-2, 0),
        ({"reward": 5, "length": 1, "ending": "terminated"}, 0, 5),
        ({"reward": 5, "length": 2, "ending": "terminated"}, 0, 2 * (5 + 0.9 * 5)),
    ],
)
def test_a_distributional_heads_support_follows_the_returns(kwargs, low, high):
    train(replay_job("dqn", toy("Counter", **kwargs), {"distributional": True, "gamma": 0.9}))
    support = RunFolder("run").checkpoints.policy(None).weights.unpack()["support"]
    assert support == pytest.approx(np.linspace(low, high, 101), rel=1e-4, abs=1e-9)
    assert rows("run")[-1]["outside_support"] == 0 or kwargs.get("length") == 2


@pytest.mark.parametrize("scales", [(2**7, 2**17), (2**-3, 2**-20)])
def test_sac_learns_the_same_from_rewards_of_any_unusual_size(scales):
    for scale in scales:
        train(replay_job("sac", toy("Counter", box=True, reward=scale)), str(scale))
    first, second = ([row.get("q_value") for row in rows(str(scale))][3:] for scale in scales)
    assert first == pytest.approx(second, rel=1e-4)


def test_sac_leaves_rewards_of_a_usual_size_alone():
    job = replay_job("sac", "Pendulum-v1")
    train(job), train(job, "plain", **{"normalize.rewards": False})
    assert rows("run")[-1]["q_value"] == rows("plain")[-1]["q_value"]
