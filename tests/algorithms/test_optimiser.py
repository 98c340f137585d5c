import copy

import torch

from trouper.algorithms.optimiser import FlatAdam


def test_it_steps_like_torchs_adam_after_clipping_and_aligns_each_parameter():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    theirs = copy.deepcopy(ours)
    optimiser, reference = FlatAdam(ours, 0.5), torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5)
    for scale in (10, 0.01, 10, 0.01):
        inputs = torch.randn(8, 3)
        optimiser.differentiate(scale * ours(inputs).square().mean())
        norm = optimiser.step(torch.tensor(0.01))
        reference.zero_grad()
        (scale * theirs(inputs).square().mean()).backward()
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert all(parameter.data_ptr() % 64 == 0 for parameter in ours.parameters())


def test_the_moments_of_a_parameter_that_has_stopped_learning_never_become_subnormal():
    layer = torch.nn.Linear(1, 1)
    optimiser = FlatAdam(layer, None)
    for step in range(1000):
        optimiser.differentiate(layer(torch.ones(1)).sum() * (step == 0))
        optimiser.step(torch.tensor(0.01))
        moments = abs(optimiser.state()["first_moments"])
        assert ((moments == 0) | (moments > torch.finfo().tiny)).all()
