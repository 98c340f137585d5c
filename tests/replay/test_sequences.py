"""Sequences from the replay, against a slow account of the steps, and the hidden states that they lead to."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from every_algorithm import TRANSFORMER, recurrent
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import Rig, replay_job, toy
from scripted import Script, everything, replay_shard

from trouper.batches.transitions import transitions
from trouper.devices.base import Device
from trouper.learner.replay_sources import gather
from trouper.networks.policies import acting_policy
from trouper.replay.shard import ReplayShard

scripts = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**16), "ending": st.sampled_from([0, 0.1, 0.4, 1]), "fillers": st.booleans()}
)


@settings(max_examples=100)
@given(scripts, st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(3, 30), *[st.integers(1, 4)] * 3)
def test_each_step_of_a_sequence_is_a_true_transition_after_its_own_episodes_rows(
    keys, lengths, slots, n_step, length, burn_in
):
    script = Script(envs=2, **keys)
    shard = replay_shard(range(2), slots, n_step=n_step, sequence_length=length, burn_in=burn_in - 1)
    for count in lengths:
        shard.add(None, script.fragment(count))
    found, expected = everything(shard).transitions, script.expected(n_step)
    before = {
        step.number: None if i == 0 or steps[i - 1].terminated or steps[i - 1].truncated else steps[i - 1]
        for steps in script.steps
        for i, step in enumerate(steps)
    }
    held = set(found.actions[:, 0, 0].tolist())
    for sample in dict(zip(found.actions[:, 0, 0].tolist(), range(len(found.actions)), strict=True)).values():
        window, fresh = found.observations["obs"][sample], found.extras["fresh"][sample]
        for step, number in enumerate(found.actions[sample, :, 0].astype(int)):
            observation, reward, discount, following = expected[number]
            row, later = found.extras["picks"][sample, step], found.extras["next_picks"][sample, step]
            assert (window[row] == observation).all()
            assert (found.rewards[sample, step], found.discounts[sample, step]) == (pytest.approx(reward), discount)
            assert not discount or ((window[later] == following).all() and not fresh[row + 1 : later + 1].any())
            assert fresh[row] == (before[number] is None or before[number].number not in held)
            assert fresh[row] or not row or (window[row - 1] == before[number].observation).all()


@pytest.mark.parametrize("network", [recurrent("lstm"), TRANSFORMER])
@pytest.mark.parametrize("mode", [None, "NEXT_STEP"])
def test_with_unchanged_weights_a_sequence_gives_the_actors_values(network, mode):
    replay = {"sequence_length": 4, "burn_in": 3, "n_step": 1}
    job = replay_job("dqn", toy("Counter", mode, length=9), network=network, replay=replay, length=5)
    rig, by_step = Rig(job | {"normalize": {"observations": False}}), {}
    policy = acting_policy(rig.plan.setup.model_config, rig.learner.weights())
    shard, model = ReplayShard(rig.plan.replay_shards[0]), rig.learner.model
    for _ in range(4):
        for fragment in rig.collect():
            numbers = (len(by_step) + np.arange(fragment.rewards.size, dtype="f")).reshape(fragment.rewards.shape)
            for t, row in enumerate(numbers):
                now = {"obs": fragment.observations["obs"][t]}
                by_step |= zip(row.tolist(), policy.step(now, fragment.extras["memory"][t])[0], strict=True)
            shard.add(None, replace(fragment, rewards=numbers))
    samples = gather([shard.draw(0, 200, shard.stats())], range(200), Device())
    batch = transitions(samples, model, 200, range(200), 0, burn_in=3)
    wanted = np.array([by_step[number] for number in samples.rewards.flatten().tolist()])
    values = model(batch.inputs).values
    np.testing.assert_allclose(values.detach(), wanted, atol=1e-5)

    window = batch.inputs.sequences.parts["flat"].requires_grad_()
    (gradient,) = torch.autograd.grad(model(batch.inputs).values.sum(), window)
    assert gradient.view(200, 8).ne(0).any(0).tolist() == [False] * 3 + [True] * 4 + [False]
