import random

import numpy as np
import pytest
import torch
from rig import MODES, Rig, small_job, toy

from trouper.envs import action_log


def fork(env, fragments=3):
    """A shard, and another rebuilt from the snapshot that it took one fragment ago."""
    job = small_job(env, shards=1, envs=3, length=7)
    original = Rig(job)
    for _ in range(fragments):
        original.collect()
    ahead = original.collect()
    return ahead, original, Rig(job, [original.actor.snapshot(0, fragments)])


def content(fragments):
    (f,) = fragments
    arrays = (*f.observations.values(), f.actions, f.rewards, f.valid, f.episodes.returns, f.episodes.lengths)
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize("fragments", [0, 3, 30])
@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "Acrobot-v1",
        "Taxi",
        toy("Strict", mask="obs", observations="nested"),
        *(toy("Wanderer", mode) for mode in (None, *MODES)),
        toy("Wanderer", source="history"),
    ],
)
def test_a_rebuilt_shard_goes_on_exactly_as_the_original(env, fragments):
    ahead, original, rebuilt = fork(env, fragments)
    assert rebuilt.inexact == [""]
    assert content(rebuilt.collect()) == content(ahead)
    for _ in range(5):
        assert content(rebuilt.collect()) == content(original.collect())


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        ({"source": "numpy"}, "numpy's global generator"),
        ({"source": "python"}, "python's global generator"),
        ({"source": "torch"}, "torch's global generator"),
        ({"source": "numpy", "hidden": True}, "numpy's global generator"),
    ],
)
def test_a_shard_that_cannot_be_rebuilt_says_why_and_goes_on(kwargs, reason):
    _, _, rebuilt = fork(toy("Wanderer", **kwargs), 12)
    assert reason in rebuilt.inexact[0]
    lengths = np.concatenate([rebuilt.collect()[0].episodes.lengths for _ in range(10)])
    assert 5 <= lengths.min() <= lengths.max() < 30


def test_history_is_capped_and_episodes_restart_beyond_the_cap(monkeypatch):
    monkeypatch.setattr(action_log, "MOST_STEPS", 50)
    _, original, rebuilt = fork(toy("Counter", length=10**6), 60)
    assert len(original.actor.snapshot(0, 60)["envs"]["actions"]) <= 50
    assert "to replay" in rebuilt.inexact[0]
    assert rebuilt.collect()[0].observations["obs"][0].tolist() == [[0]] * 3


def test_shards_in_one_process_do_not_share_a_space_that_they_sample():
    alone, together = (Rig(small_job(toy("Wanderer", source="space"), shards=shards)) for shards in (1, 2))
    for _ in range(2):
        assert content(alone.collect()) == content(together.collect()[:1])


@pytest.mark.parametrize("source", ["numpy", "python", "torch"])
def test_shards_neither_see_nor_disturb_the_processs_global_generators(source):
    def collect(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        fragments = Rig(small_job(toy("Wanderer", source=source))).collect()
        after = random.random(), np.random.random(), torch.rand(())
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        assert after == (random.random(), np.random.random(), torch.rand(()))
        return [fragment.observations["obs"][0].tolist() for fragment in fragments]

    first, second = collect(1)
    assert [first, second] == collect(2)
    assert first != second
