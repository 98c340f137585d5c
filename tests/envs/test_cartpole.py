import gymnasium
import numpy as np
import pytest
from rig import Rig, small_job

from trouper.envs.cartpole import CartPoleBatch
from trouper.envs.vector import VectorBatch


@pytest.mark.parametrize("kwargs", [{}, {"max_episode_steps": 12}, {"sutton_barto_reward": True}])
def test_its_steps_are_gymnasiums_to_the_bit(kwargs):
    spaces, choices = Rig(small_job("CartPole-v1")).plan.spaces, np.random.default_rng(0)
    ours, theirs = batches = [
        kind(
            gymnasium.make_vec("CartPole-v1", 5, "vector_entry_point", **kwargs), spaces, np.random.default_rng(1), None
        )
        for kind in (CartPoleBatch, VectorBatch)
    ]
    for batch in batches:
        batch.reset()
    endings = 0
    for actions in choices.integers(2, size=(300, 5)):
        np.testing.assert_equal(tuple(outcome := ours.step(actions)), tuple(theirs.step(actions)))
        np.testing.assert_equal(*((batch._env.state, batch.observations, batch.live) for batch in batches))
        endings += outcome.terminated.sum()
    assert endings > 3
