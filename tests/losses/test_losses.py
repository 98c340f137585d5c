import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from trouper import losses


def test_clipping_removes_the_gradient_only_where_the_ratio_has_gone_far_enough_the_right_way():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.0]), torch.tensor([2.0, -2.0, 2.0, -2.0, 2.0])
    found = losses.clipped_surrogate_loss(log_ratios := ratios.log().requires_grad_(), advantages, 0.2)
    assert found.tolist() == pytest.approx([-2.4, 3.0, -1.0, 1.6, -2.0])
    assert (torch.autograd.grad(found.sum(), log_ratios)[0] / ratios).tolist() == pytest.approx([0, 2, -2, 0, -2])


def test_value_clipping_keeps_the_worse_of_the_two_errors():
    found = losses.clipped_value_loss(torch.tensor([3.0, -3.0, 0.2]), torch.zeros(3), torch.full((3,), 4.0), 0.5)
    assert found.tolist() == pytest.approx([3.5**2, 7**2, 3.8**2])


def test_the_approximate_kl_is_exact_in_expectation():
    acting, learning = (Categorical(logits=torch.tensor(own)) for own in ([0.0, 1, 2], [1.0, 0, 1]))
    found = acting.probs @ losses.approximate_kl(learning.logits - acting.logits)
    torch.testing.assert_close(found, kl_divergence(acting, learning))


def test_the_bounds_loss_is_the_square_of_what_lies_beyond_the_soft_bound():
    assert losses.bounds_loss(torch.tensor([[1.1, -0.3], [2.1, -3.1]])).tolist() == pytest.approx([0, 5])


def test_the_expectile_loss_is_least_at_the_expectile():
    candidates = torch.linspace(0, 1, 101)  # The expectile of a fair coin's 0 and 1 is its own level.
    found = losses.expectile_loss(torch.tensor([[0.0], [1.0]]) - candidates, 0.7).sum(0)
    assert candidates[found.argmin()] == pytest.approx(0.7)


def test_the_quantile_loss_is_that_of_a_loop_over_pairs_and_is_least_at_the_quantiles():
    torch.manual_seed(0)
    quantiles, targets = 2 * torch.randn(2, 3, 4), 2 * torch.randn(3, 5)

    def pair(quantile, level, target):
        error = target - quantile
        return abs(level - (error < 0)) * (error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5)

    expected = [
        [
            sum(pair(q, (i + 0.5) / 4, t) for i, q in enumerate(row) for t in own) / 20
            for row, own in zip(member, targets.tolist(), strict=True)
        ]
        for member in quantiles.tolist()
    ]
    torch.testing.assert_close(losses.quantile_huber_loss(quantiles, targets), torch.tensor(expected))
    exact = torch.tensor([[125.0, 375.0, 625.0, 875.0]], requires_grad=True)
    loss = losses.quantile_huber_loss(exact, torch.arange(1000.0)[None] + 0.5, kappa=0.01)
    assert torch.autograd.grad(loss, exact)[0].abs().max() < 1e-6
