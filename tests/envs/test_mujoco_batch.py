"""Our vector form of the MuJoCo envs, against Gymnasium's own `step`."""

import numpy as np
import pytest
from rig import Rig, small_job, train

from trouper.envs.mujoco_batch import MujocoBatch
from trouper.envs.serial import SerialBatch

OTHER_COSTS = {
    "forward_reward_weight": 0.7,
    "ctrl_cost_weight": 0.3,
    "exclude_current_positions_from_observation": False,
}
CASES = [
    *((name, {}) for name in ("HalfCheetah", "Swimmer", "Hopper", "Walker2d", "Ant", "Humanoid")),
    ("HalfCheetah", {**OTHER_COSTS, "frame_skip": 2}),
    ("Hopper", {**OTHER_COSTS, "terminate_when_unhealthy": False, "healthy_reward": 2}),
    ("Ant", {**OTHER_COSTS, "include_cfrc_ext_in_observation": False, "main_body": "aux_1"}),
    ("Humanoid", {**OTHER_COSTS, "include_cinert_in_observation": False, "contact_cost_range": [0, 0.01]}),
]


def envs_of(name, kwargs, native, snapshots=None, **keys):
    env = {"id": f"{name}-v5", "kwargs": {"max_episode_steps": 70, **kwargs}, "native": native}
    return Rig(small_job(env, shards=1, envs=3, **keys), snapshots).actor._shards[0]._envs


@pytest.mark.parametrize(("name", "kwargs"), CASES)
def test_its_steps_are_gymnasiums_to_the_bit_and_either_rebuilds_the_other(name, kwargs):
    ours, theirs = envs_of(name, kwargs, True), envs_of(name, kwargs, False)
    assert (type(ours), type(theirs)) == (MujocoBatch, SerialBatch)
    endings, shape = np.zeros(2), (150, 3, *ours.copies[0].action_space.shape)
    for step, actions in enumerate(np.random.default_rng(0).standard_normal(shape, np.float32)):
        np.testing.assert_equal(tuple(outcome := ours.step(actions)), tuple(theirs.step(actions)))
        np.testing.assert_equal(ours.observations, theirs.observations)
        endings += outcome.terminated.sum(), outcome.truncated.sum()
        if step == 100:
            saved, ours = theirs.snapshot(), envs_of(name, kwargs, True)
            assert not ours.restore(saved).reason
    np.testing.assert_equal(ours.snapshot(), theirs.snapshot())
    assert endings[0] > 0 if getattr(ours._first, "_terminate_when_unhealthy", False) else endings[1] == 6


def test_a_job_that_logs_info_steps_gymnasiums_env_and_gets_the_same_weights():
    assert type(envs_of("Hopper", {}, True, tracking={"info": ["x_velocity"]})) is SerialBatch
    job = small_job("Hopper-v5", length=32)
    assert train(job, "a").weights_sha256 == train(job, "b", **{"tracking.info": ["x_velocity"]}).weights_sha256
