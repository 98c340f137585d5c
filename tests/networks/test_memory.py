import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rig import MODES, Rig, small_job, toy

from trouper.networks.cores import GatedCore
from trouper.networks.memory import Lockstep, Sequences
from trouper.networks.policies import acting_policy


@given(
    st.sampled_from(["lstm", "gru"]),
    st.integers(1, 12),
    st.integers(1, 4),
    st.sampled_from([0, 0.1, 0.5, 1]),
    st.integers(0, 99),
)
def test_whole_sequences_give_the_features_and_gradients_of_single_steps(kind, length, envs, ending, seed):
    torch.manual_seed(seed)
    generator, memory = np.random.default_rng(seed), GatedCore(kind, 3, 5)
    ended = generator.random((length, envs)) < ending
    final_at = np.argwhere(ended & (generator.random(ended.shape) < 0.5))
    fresh = np.concatenate([np.zeros((1, envs), bool), ended])
    x, first = torch.randn(fresh.size + len(final_at), 3, requires_grad=True), torch.randn(envs, memory.width)

    steps, states, state = [], [], first
    for t, row in enumerate(x[: fresh.size].split(envs)):
        features, state = memory.step(row, state * torch.tensor(~fresh[t])[:, None])
        steps.append(features), states.append(state)
    steps.append(memory.step(x[fresh.size :], torch.stack(states)[final_at[:, 0], final_at[:, 1]])[0])

    expected, found = torch.cat(steps), Sequences(fresh, first, final_at).unroll(memory, x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(Lockstep(torch.tensor(fresh), first, torch.tensor(final_at)).unroll(memory, x), expected)
    weighting, leaves = torch.randn_like(found), [x, *memory.parameters()]
    gradients = [torch.autograd.grad((features * weighting).sum(), leaves) for features in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("ending", "calls"), [(0, 1), (0.05, 6), (0.9, 6)])
def test_a_few_kernel_calls_with_bounded_padding_cover_any_number_of_episodes(ending, calls):
    fresh = np.random.default_rng(0).random((256, 64)) < ending
    fresh[:, 0] = False
    groups = Sequences(fresh, torch.zeros(64, 2), np.zeros((0, 2), int)).groups
    assert len(groups) <= calls
    assert sum(rows.numel() for rows, _ in groups) < 3 * fresh.size


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_memory_crosses_rollouts_and_is_cleared_between_episodes(kind, mode):
    rig = Rig(small_job(toy("Counter", mode, length=6, constant=True), shards=1, length=4, network={"memory": kind}))
    rig.learn()
    policy, memory, expected = (
        acting_policy(rig.plan.setup.model_config, rig.learner.weights()),
        np.zeros((1, 64 * (1 + (kind == "lstm"))), "f"),
        [],
    )
    for _ in range(7):  # The observation never changes, so only a memory can tell these apart.
        expected.append(policy._predictions({"obs": np.zeros((1, 1), "f")}, memory)[0])
        memory = policy.step({"obs": np.zeros((1, 1), "f")}, memory)[1]
    assert len(set(expected)) == 7
    expected = rig.learner.model.denormalize_values(torch.tensor(expected))
    batches = [rig.rollout(rig.collect()) for _ in range(5)]
    found = [batch.evaluate() for batch in batches]
    valid = torch.cat([batch.valid[:, 0] for batch in batches])
    before, after = (
        torch.cat([getattr(one, name)[:, 0] for one in found])[valid][2:14] for name in ("values", "next_values")
    )
    torch.testing.assert_close(before, expected[:6].repeat(2))
    torch.testing.assert_close(after, expected[1:].repeat(2))
