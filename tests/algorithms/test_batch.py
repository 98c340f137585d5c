import numpy as np
import pytest
import torch
from rig import MODES, Rig, small_job, toy

from trouper.algorithms.base import values_around_steps
from trouper.algorithms.batch import Batch
from trouper.devices.base import Device


@pytest.mark.parametrize("mode", [None, *MODES])
def test_every_trained_step_leads_to_the_next_count_also_at_cuts_and_in_slices(mode):
    rig = Rig(small_job(toy("Counter", mode, length=3, reuse=True), shards=3, envs=2, length=7))
    for _ in range(3):
        whole = Batch.join([Batch.of(fragment, Device()) for fragment in rig.collect()])
        for batch in (whole, whole.envs(1, 4), whole.envs(1, 6, 2)):
            before, after = values_around_steps(batch, batch.all_observations()["obs"][:, 0])
            assert set(before[batch.valid].tolist()) == {0, 1, 2}
            assert torch.equal(after[batch.valid], before[batch.valid] + 1)


def test_running_returns_cross_fragments_and_stop_at_episode_ends():
    keys = {"algorithm": {"gamma": 0.5}, "normalize": {"rewards": True}}
    rig = Rig(small_job(toy("Counter", length=3), shards=1, envs=2, length=2, **keys))
    running = np.concatenate([rig.collect()[0].running_returns for _ in range(3)])
    assert running[:, 0].tolist() == [1, 1.5, 1.75, 1, 1.5, 1.75]
