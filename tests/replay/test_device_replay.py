import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rig import TENSOR_PENDULUM, replay_job, train
from scripted import GAMMA, Script, replay_shard

import trouper
from trouper.batches.trajectories import Trajectories
from trouper.devices.base import Device
from trouper.replay.device_replay import DeviceReplay
from trouper.replay.settings import ReplaySettings


def replay(sizes, **settings):
    spaces = replay_shard(range(1), 9)._plan.layout.spaces
    return DeviceReplay(spaces, ReplaySettings(**settings), sizes, GAMMA, Device())


def everything(store, count=3000):
    torch.manual_seed(0)
    samples = store.samples(rows := store.draw(count))
    return rows, samples.actions[:, 0].long().numpy(), samples


@given(
    st.integers(0, 999),
    st.integers(1, 4),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=1, max_size=12),
)
def test_samples_are_the_newest_steps_with_their_true_futures_in_any_order_of_shards(seed, n_step, fillers, turns):
    scripts = [Script(seed + shard, envs=1 + shard, shard=shard, fillers=fillers) for shard in (0, 1)]
    store, kept = replay((1, 2), capacity=3 * 7, n_step=n_step), [[], []]
    for shard, restarts in turns:
        if restarts:
            scripts[shard].restart()
        store.add(shard, Trajectories.of(fragment := scripts[shard].fragment(3), Device()))
        kept[shard] += [row[valid].tolist() for row, valid in zip(fragment.rewards, fragment.valid, strict=True)]
    expected, (_, numbers, samples) = scripts[0].expected(n_step) | scripts[1].expected(n_step), everything(store, 400)
    assert set(numbers) == {number for rows in kept for row in rows[-7:] for number in row}
    assert store.size() == len(set(numbers))
    for i in np.unique(numbers, return_index=True)[1]:
        observation, reward, discount, following = expected[numbers[i]]
        assert (samples.observations["obs"][i].numpy() == observation).all()
        assert (samples.rewards[i], samples.discounts[i]) == pytest.approx((reward, discount), rel=1e-5)
        assert not discount or (samples.next_observations["obs"][i].numpy() == following).all()


def test_rows_are_drawn_in_proportion_to_their_priorities_and_new_ones_get_the_highest():
    script, store = Script(0, envs=1, ending=0), replay((1,), capacity=9, prioritized=True, alpha=0.5)
    store.add(0, Trajectories.of(script.fragment(3), Device()))
    store.prioritise(torch.tensor([0, 1, 2, 1]), torch.tensor([1.0, 4, 9, 1]))
    store.add(0, Trajectories.of(script.fragment(1), Device()))
    rows, _, samples = everything(store, 40_000)
    assert (rows.bincount() / 40_000).tolist() == pytest.approx([1 / 9, 2 / 9, 3 / 9, 3 / 9], abs=0.01)
    torch.testing.assert_close(samples.priorities, torch.tensor([1.0, 2, 3, 3])[rows])


@pytest.mark.parametrize("save", [True, False])
def test_a_resume_is_exact_with_the_saved_rows_and_says_so_without(save):
    settings = {"on_device": True, "prioritized": True, "n_step": 3, "capacity": 100, "save": save}
    job = replay_job("sac", TENSOR_PENDULUM, {"updates_per_step": 0.2}, replay=settings)
    train(job, steps=128)
    resumed, straight = trouper.resume("run", overrides={"steps": 256}, progress=False), train(job, "straight")
    assert (resumed.weights_sha256 == straight.weights_sha256, resumed.exact) == (save, save)
    assert straight.updates == 43
