import numpy as np
import pytest
from gymnasium import spaces
from rig import MODES, Rig, small_job, toy, train
from toy_envs import ANY, Strict

import trouper
from trouper.envs.describe import describe

FLOAT32_MAX = np.finfo(np.float32).max


def to_env(low, high, action):
    box = spaces.Box(np.float32(low), np.float32(high))
    return describe(ANY, box, masked=False).action.to_env(np.float32([action]))[0].tolist()


def test_finite_bounds_are_rescaled_and_clipped():
    assert to_env([0, -5], [1, 20], [0, 0]) == [0.5, 7.5]
    assert to_env([0, -5], [1, 20], [-1, 9]) == [0, 20]


def test_infinite_and_float32_max_bounds_are_not_rescaled():
    assert to_env([-np.inf, -FLOAT32_MAX, 0, 0], [np.inf, FLOAT32_MAX, np.inf, 4], [3, -3, -3, 0]) == [3, -3, 0, 2]


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
@pytest.mark.parametrize(
    "kwargs",
    [
        {"actions": "shifted", "observations": "nested"},
        {"actions": "uneven"},
        {"actions": "matrix"},
        {"actions": "scalar"},
        {"mask": "obs", "observations": "nested"},
        {"mask": "info"},
    ],
)
def test_the_env_gets_only_legal_actions_in_training_evaluation_and_use(algorithm, kwargs):
    train(small_job(toy("Strict", **kwargs), algorithm=algorithm, evaluation={"episodes": 3}))
    env, policy = Strict(**kwargs), trouper.load_policy("run", seed=0)
    observation, info = env.reset(seed=1)
    for step in range(20):
        action = policy.act(observation, mask=info.get("action_mask"), deterministic=step % 2)
        assert action in env.action_space
        observation, *_, info = env.step(action)


def test_images_stay_uint8_until_the_network():
    (fragment,) = Rig(small_job(toy("Strict", observations="nested"), shards=1)).collect()
    assert fragment.observations["obs.view"].dtype == np.uint8


def test_a_fraction_in_a_uint8_space_is_refused():
    with pytest.raises(trouper.JobError, match=r"holds 0\.7, but its space declares uint8"):
        train(small_job(toy("Fractional")))


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("mask", ["obs", "info"])
def test_an_empty_mask_is_an_error_on_a_live_step_and_fine_at_the_end(mode, mask):
    assert train(small_job(toy("Strict", mode, mask=mask, empty_at=4)), "ends").status == "succeeded"
    with pytest.raises(trouper.RunError, match="shard 0, step 2: env 0: action_mask allows no action"):
        train(small_job(toy("Strict", mode, mask=mask, empty_at=2)))
