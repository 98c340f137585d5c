import numpy as np
import pytest
import torch
from rig import MODES, Rig, small_job, toy


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
@pytest.mark.parametrize("mode", [None, *MODES])
def test_every_trained_step_leads_to_the_next_count_also_at_endings_and_in_parts(mode, ending):
    rig = Rig(small_job(toy("Counter", mode, length=3, reuse=True, ending=ending), shards=3, envs=2, length=7))
    for _ in range(3):
        whole = rig.rollout(rig.collect())
        for part in (whole, whole.some_envs(1, 4), *whole.split(4), *whole.split(1)):
            before, after = part.observations["obs"][:-1, :, 0], part.next_observations["obs"][..., 0]
            assert set(before[part.valid].tolist()) == {0, 1, 2}
            assert torch.equal(after[part.valid], before[part.valid] + 1)


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_an_epoch_holds_each_step_once_with_its_own_columns_and_means_leave_out_filler(memory):
    keys = {"network": {"memory": memory}, "normalize": {"observations": False}}
    rig = Rig(small_job(toy("Counter", "NEXT_STEP", length=3), shards=1, envs=3, length=10, **keys))
    rollout = rig.rollout(rig.collect())
    numbers, counts = torch.arange(30.0).view(10, 3), rollout.observations["obs"][:-1, :, 0]
    batches = list(rollout.minibatches(3, numbers=numbers, next_inputs=rollout.next_inputs))
    assert sorted(torch.cat([batch.numbers for batch in batches]).tolist()) == list(range(30))
    for batch in batches:
        valid = batch.weights > 0
        assert torch.equal(batch.inputs.flat[:, 0], counts.flatten()[batch.numbers.long()])
        assert torch.equal(batch.next_inputs.flat[valid], batch.inputs.flat[valid] + 1)
    assert not rollout.valid.all()
    expected = numbers[rollout.valid].mean()
    torch.testing.assert_close(sum(batch.mean(batch.numbers) for batch in batches) / 3, expected)
    torch.testing.assert_close(rollout.mean(numbers), expected)
    assert rollout.standardize(numbers)[rollout.valid].std(correction=0) == pytest.approx(1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda rollout: next(rollout.minibatches(33)), "1 to 32 parts"),
        (lambda rollout: next(rollout.split(5)), "1 to 4 parts"),
        (lambda rollout: next(rollout.minibatches(2, flat=torch.zeros(32))), r"flat must be .* begins \(8, 4\)"),
        (lambda rollout: next(rollout.minibatches(1)).mean(torch.zeros(32, 1)), "one number for each step"),
    ],
)
def test_a_wrong_count_or_shape_is_explained(mistake, message):
    rig = Rig(small_job("CartPole-v1"))
    with pytest.raises(ValueError, match=message):
        mistake(rig.rollout(rig.collect()))


def test_running_returns_cross_fragments_and_stop_at_episode_ends():
    keys = {"algorithm": {"gamma": 0.5}, "normalize": {"rewards": True}}
    rig = Rig(small_job(toy("Counter", length=3), shards=1, envs=2, length=2, **keys))
    running = np.concatenate([rig.collect()[0].running_returns for _ in range(3)])
    assert running[:, 0].tolist() == [1, 1.5, 1.75, 1, 1.5, 1.75]
