import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trouper.losses.returns import gae, vtrace

unit = st.floats(0, 1)


@st.composite
def rollouts(draw):
    shape = (draw(st.integers(1, 12)), draw(st.integers(1, 3)))
    generator = np.random.default_rng(draw(st.integers(0, 10**6)))
    rewards, log_ratios, finals = generator.normal(size=(3, *shape))
    values = generator.normal(size=(shape[0] + 1, shape[1]))
    terminated, truncated = generator.random((2, *shape)) < 0.2
    next_values = np.where(terminated | truncated, finals, values[1:])
    return [torch.tensor(x) for x in (rewards, values[:-1], next_values, terminated, truncated, log_ratios)]


def rest_of_episode(start, env, terminated, truncated):
    for t in range(start, len(terminated)):
        yield t
        if terminated[t, env] or truncated[t, env]:
            return


def slow_gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    """The paper's definition: a geometric mixture of n-step advantages, the longest taking what is left."""
    result = torch.zeros_like(rewards)
    for start, env in np.ndindex(rewards.shape):
        steps = list(rest_of_episode(start, env, terminated, truncated))
        for n, last in enumerate(steps, 1):
            gained = sum(gamma ** (t - start) * rewards[t, env] for t in steps[:n])
            bootstrap = 0 if terminated[last, env] else gamma**n * next_values[last, env]
            weight = lam ** (n - 1) * (1 if last == steps[-1] else 1 - lam)
            result[start, env] += weight * (gained + bootstrap - values[start, env])
    return result


def slow_vtrace(rewards, values, next_values, terminated, truncated, log_ratios, gamma, lam, rho_clip, c_clip):
    """Equation 1 of the paper, term by term, and the policy gradient's factor from section 4.2."""
    rho, c = log_ratios.exp().clamp(max=rho_clip), lam * log_ratios.exp().clamp(max=c_clip)
    targets, advantages = values.clone(), torch.zeros_like(values)
    for s, env in np.ndindex(rewards.shape):
        for t in rest_of_episode(s, env, terminated, truncated):
            after = 0 if terminated[t, env] else next_values[t, env]
            delta = rho[t, env] * (rewards[t, env] + gamma * after - values[t, env])
            targets[s, env] += gamma ** (t - s) * c[s:t, env].prod() * delta
    for s, env in np.ndindex(rewards.shape):
        last = truncated[s, env] or s == len(rewards) - 1
        after = 0 if terminated[s, env] else next_values[s, env] if last else targets[s + 1, env]
        advantages[s, env] = rho[s, env] * (rewards[s, env] + gamma * after - values[s, env])
    return targets, advantages


@given(rollouts(), unit, unit)
def test_gae_matches_its_definition(rollout, gamma, lam):
    torch.testing.assert_close(gae(*rollout[:5], gamma, lam), slow_gae(*rollout[:5], gamma, lam))


@given(rollouts(), unit, unit, st.floats(0.5, 3), st.floats(0.5, 3))
def test_vtrace_matches_its_definition(rollout, gamma, lam, rho_clip, c_clip):
    settings = (gamma, lam, rho_clip, c_clip)
    torch.testing.assert_close(vtrace(*rollout, *settings), slow_vtrace(*rollout, *settings))


@given(rollouts(), unit, unit)
def test_on_policy_vtrace_gives_lambda_returns(rollout, gamma, lam):
    targets, _ = vtrace(*rollout[:5], torch.zeros_like(rollout[0]), gamma, lam)
    torch.testing.assert_close(targets, rollout[1] + gae(*rollout[:5], gamma, lam))


@pytest.mark.parametrize(("terminal", "expected"), [(False, -0.2), (True, -2.0)])
def test_a_cut_sees_its_final_observation_and_not_the_next_episode(terminal, expected):
    values = torch.tensor([[2.0], [2.0], [50.0], [50.0]])
    cut = torch.tensor([[False], [True], [False], [False]])
    rollout = (torch.zeros(4, 1), values, values, cut & terminal, cut)
    assert gae(*rollout, 0.9, 0.95)[1].item() == pytest.approx(expected)
    assert vtrace(*rollout, torch.zeros(4, 1), 0.9)[1][1].item() == pytest.approx(expected)
