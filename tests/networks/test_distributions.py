import pytest
import torch
from torch.distributions import Categorical, Normal

from trouper.actions import option_table
from trouper.networks.distributions import SquashedGaussian, categorical, gaussian, mixed


def test_a_masked_categorical_is_the_categorical_of_its_legal_actions():
    torch.manual_seed(0)
    logits, actions = torch.randn(9, 4) * 5, torch.randint(3, (9,))
    reference = Categorical(logits=logits[:, :3])
    scores = categorical(logits, torch.tensor([True, True, True, False]).expand(9, 4), actions)
    torch.testing.assert_close(scores, (reference.log_prob(actions), reference.entropy()))


def test_one_legal_action_has_log_probability_and_entropy_zero():
    logits = torch.tensor([[3.0, -4.0, 1.0]], requires_grad=True)
    log_prob, entropy = categorical(logits, torch.tensor([[False, True, False]]), torch.tensor([1]))
    (log_prob + entropy).backward()
    assert (log_prob.item(), entropy.item()) == (0, 0)
    assert logits.grad.isfinite().all()


def test_the_gaussian_matches_torch():
    torch.manual_seed(0)
    means, actions, log_std = torch.randn(9, 3), torch.randn(9, 3), torch.randn(3)
    reference = Normal(means, log_std.exp())
    expected = (reference.log_prob(actions).sum(1), reference.entropy().sum(1))
    torch.testing.assert_close(gaussian(means, log_std, actions), expected)


def test_mixed_actions_are_independent_categoricals_and_a_gaussian():
    torch.manual_seed(0)
    outputs, log_std, mask = torch.randn(9, 7), torch.randn(2), torch.tensor([True] * 4 + [False]).expand(9, 5)
    actions = torch.cat([torch.randint(2, (9, 2)), torch.randn(9, 2)], 1)
    first, second = Categorical(logits=outputs[:, :2]), Categorical(logits=outputs[:, 2:4])
    rest = Normal(outputs[:, 5:], log_std.exp())
    log_probs = first.log_prob(actions[:, 0]) + second.log_prob(actions[:, 1]) + rest.log_prob(actions[:, 2:]).sum(1)
    expected = log_probs, first.entropy() + second.entropy() + rest.entropy().sum(1)
    torch.testing.assert_close(mixed(outputs, mask, torch.tensor(option_table([2, 3])), log_std, actions), expected)


def test_the_squashed_gaussian_keeps_its_density_and_gradients_where_tanh_is_one():
    sample = SquashedGaussian(torch.tensor([[10.0, 0.0], [-10.0, 0.0], [300.0, 50.0]]), torch.zeros(3, 1))
    assert sample.log_probs[:2].tolist() == pytest.approx([17.695, 17.695], abs=1e-3)
    assert sample.actions[:, 0].tolist() == [1, -1, 1]
    assert sample.backward(torch.ones(3, 1), torch.tensor(1.0)).tolist() == [[2, -1], [-2, -1], [2, 0]]
