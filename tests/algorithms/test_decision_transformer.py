"""The Decision Transformer, on a dataset whose returns say what was done."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from recordings import offline_job, write
from rig import train

import trouper
from trouper.algorithms.dt import DecisionTransformer


def test_acting_a_step_at_a_time_gives_what_a_sequence_does():
    torch.manual_seed(0)
    core, x = DecisionTransformer(3, 8, context=6), torch.randn(5, 2, 3)
    core.return_range.copy_(torch.tensor([-50, 50]))
    core.target_return.fill_(7)
    state, stepped = core.initial_state().repeat(2, 1), []
    for row in x:
        outputs, state = core.step(row, state)
        stepped.append(outputs)
    earned = torch.stack([torch.zeros(2), *map(core.rewards, x, x[1:])]).cumsum(0)
    tokens = torch.cat([x, 7 - earned[..., None], torch.arange(1.0, 6)[:, None, None].expand(-1, 2, 1)], 2)
    other_episode = tokens[:3] + torch.tensor([9, 9, 9, 9, 4])
    found = core(torch.cat([other_episode, tokens]).transpose(0, 1))[:, 3:]
    torch.testing.assert_close(found, torch.stack(stepped, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("target", "action"), [("auto", 2), (10, 1), (0, 0)])
def test_it_takes_the_actions_that_earn_its_target(target, action, monkeypatch, tmp_path):
    """An episode repeats one action three times, and is paid ten times that at its end. Shards cut some in two."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    seen = np.arange(4, dtype="f")[:, None]
    episodes = [(seen, np.full(3, own), np.array([0, 0, 10.0 * own]), True) for own in (0, 0, 0, 1, 2) * 5]
    name = write("late-v0", spaces.Box(0, 3, (1,)), spaces.Discrete(3), episodes)
    network = {"hidden": [32], "memory_size": 16, "memory_kwargs": {"context": 3, "layers": 1}}
    train(offline_job("dt", name, {"target_return": target, "lr": 3e-3}, network=network, steps=500))
    policy = trouper.load_policy("run")
    assert [policy.act(obs) for obs in seen[:3]] == [action] * 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"replay": {"n_step": 3}}, "n_step: 1"),
        ({"replay": {"sequence_length": 2}}, "its context, 20"),
        ({"network": {"memory_kwargs": {"heads": 5}}}, "must divide"),
    ],
)
def test_keys_that_would_mislead_it_are_refused(keys, message, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    name = write("one-v0", spaces.Box(0, 3, (1,)), spaces.Discrete(3), [(np.zeros((2, 1), "f"), [0], [0.0], True)])
    with pytest.raises(trouper.JobError, match=message):
        train(offline_job("dt", name, **keys))
