"""Each fused function, against the same function as torch runs it, which is what a GPU does."""

import pytest
import torch
from guards import guarded_memory
from torch import rand, randn, tensor

from trouper.algorithms import critics, ppo, sac
from trouper.maths import fusion
from trouper.networks import distributions, scores


def cases(n):
    actions, options, number = torch.randint(5, (n,)), torch.arange(5), tensor(0.2)
    mask, values, outputs = (rand(n, 5) < 0.6) | (options == actions[:, None]), randn(3, n, 1), 4 * randn(n, 6)
    values[1, 0] = values[0, 0] = -9  # a tie
    return [
        (scores._categorical, 30 * randn(n, 5), mask, actions, options),
        (scores._categorical, randn(5, n).t(), None, actions.int(), options),
        (scores._categorical_backward, randn(n, 5).log_softmax(1), rand(n), actions, options, randn(n), randn(n)),
        (scores._gaussian, randn(n, 3), randn(n, 3), randn(3)),
        (scores._gaussian_backward, randn(n, 3), randn(n, 3), rand(3), randn(n), number.expand(n)),
        (distributions._squash, outputs, randn(n, 2, 3)[:, 1]),
        (distributions._squash_backward, outputs, randn(n, 3), randn(n, 3).tanh(), randn(n, 3), number),
        (ppo._policy_terms, 0.3 * randn(n), rand(n), 0.1 * randn(n), randn(n), rand(n), number, tensor(0.01)),
        (ppo._value_terms, randn(n, 1), randn(n), rand(n), None, None, 0.5),
        (ppo._value_terms, randn(n, 1), randn(n), rand(n), randn(n), 0.4, 0.5),
        (critics._errors, values, randn(n), rand(n), randn(n), rand(n), 0.1),
        (sac._soft_values, values, randn(n), number),
        (sac._policy_loss, values, randn(n), number, 0.1),
    ]


@pytest.mark.parametrize("case", range(len(cases(1))))
def test_the_kernel_gives_what_torch_does(case, cpu, monkeypatch):
    monkeypatch.setattr(fusion, "this_cpu", lambda: cpu)
    torch.manual_seed(case)
    for rows in (cpu.lanes - 1, 5 * cpu.lanes + 2):  # Plans are kept by shape, so each CPU needs its own.
        function, *given = cases(rows)[case]
        with guarded_memory(monkeypatch):
            found = function(*given)
        wide = [own.double() if torch.is_tensor(own) and own.is_floating_point() else own for own in given]
        torch.testing.assert_close(found, tuple(own.float() for own in function(*wide)), atol=1e-4, rtol=1e-4)


def test_a_sum_over_no_rows_is_zero_and_a_wide_row_is_left_to_torch():
    squares = fusion.fused((0,), (0, fusion.SUM))(lambda x: (x * x, x))
    for x in (torch.empty(0, 3), randn(4, 500)):
        torch.testing.assert_close(squares(x), (x * x, x.sum(0)))


def test_autograd_sees_through_it():
    x = randn(4, requires_grad=True)
    (total,) = fusion.fused((0,), (fusion.SUM,))(lambda x: (x * x,))(x)
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], 2 * x)


def test_a_nan_in_either_critic_is_not_hidden_by_the_other():
    values = tensor([[1, torch.nan, 1], [torch.nan, 1, 2]])[..., None]
    assert sac._soft_values(values, torch.zeros(3), tensor(0.2))[0].isnan().tolist() == [True, True, False]
