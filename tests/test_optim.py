import copy

import pytest
import torch
from torch import nn

from trouper import compiled
from trouper.optim import Adam


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


@pytest.mark.parametrize("compile_it", [False, True])
def test_it_steps_like_torchs_adamw_after_clipping_with_a_rate_for_each_part(compile_it):
    ours = network()
    theirs, keys = copy.deepcopy(ours), {"betas": (0.8, 0.99), "eps": 1e-5}
    optimizer = Adam(ours, 0.01, {ours[2]: 0.05, ours[0]: None}, max_grad_norm=0.5, weight_decay=0.3, **keys)
    groups = [
        {"params": [own], "lr": lr, "weight_decay": 0.3 * (own.dim() == 2)}
        for layer, lr in ((theirs[0], 0.01), (theirs[2], 0.05))
        for own in layer.parameters()
    ]
    reference = torch.optim.AdamW(groups, **keys)

    def step(inputs, scale):
        return optimizer.step(scale * ours(inputs).square().mean())

    step = compiled(step) if compile_it else step
    for scale in torch.tensor([10, 0.01, 10, 0.01]):
        norm = step(inputs := torch.randn(8, 3), scale)
        reference.zero_grad()
        (scale * theirs(inputs).square().mean()).backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs.parameters(), 0.5))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert all(parameter.data_ptr() % 64 == 0 for parameter in ours.parameters())


def test_a_skipped_step_changes_nothing():
    layers = network()
    optimizer, before = Adam(layers, 0.1, weight_decay=0.5), copy.deepcopy(layers.state_dict())
    optimizer.step(layers(torch.ones(3)).sum(), skip=torch.tensor(True))
    torch.testing.assert_close(layers.state_dict(), before, atol=0, rtol=0)
    assert not any(own.any() for own in optimizer.state_dict().values())


def test_two_optimisers_can_share_a_layer_and_a_parameter_can_be_assigned():
    ours = network()
    theirs = copy.deepcopy(ours)
    pairs = [
        (Adam(own, 0.1), torch.optim.Adam(other.parameters(), 0.1))
        for own, other in ((ours, theirs), (ours[0], theirs[0]))
    ]
    for round_number in range(3):
        for layers in (ours, theirs):
            layers[2].weight.data = torch.full((1, 5), 0.1 * round_number + 0.1)
        for optimizer, reference in pairs:
            optimizer.step(ours(torch.ones(3)).square().sum())
            theirs.zero_grad()
            theirs(torch.ones(3)).square().sum().backward()
            reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_loss_from_before_a_step_or_of_several_numbers_is_refused():
    layers = network()
    optimizer, stale = Adam(layers, 0.1), layers(torch.ones(3)).sum()
    optimizer.step(layers(torch.ones(3)).sum())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        optimizer.step(stale)
    with pytest.raises(ValueError, match="take its mean"):
        optimizer.step(layers(torch.ones(2, 3)))


def test_the_moments_of_a_parameter_that_has_stopped_learning_never_become_subnormal():
    layer = nn.Linear(1, 1)
    optimizer = Adam(layer, 0.01)
    for step in range(1000):
        optimizer.step(layer(torch.ones(1)).sum() * (step == 0))
        moments = optimizer.state_dict()["first_moments"].abs()
        assert ((moments == 0) | (moments > torch.finfo().tiny)).all()


def test_a_parameter_that_is_frozen_later_keeps_its_value_despite_momentum_and_decay():
    layer = nn.Linear(2, 2)
    optimizer = Adam(layer, 0.1, weight_decay=0.5)
    optimizer.step(layer(torch.ones(2)).sum())
    layer.weight.requires_grad_(False)
    before = copy.deepcopy(layer)
    optimizer.step(layer(torch.ones(2)).sum())
    assert torch.equal(layer.weight, before.weight)
    assert not torch.equal(layer.bias, before.bias)


def test_a_compiled_step_keeps_a_small_gradient_after_a_large_one():
    def weight_after(wrap):
        optimizer = Adam(weight := nn.Parameter(torch.zeros(())), 1.0, betas=(0.0, 0.0))
        step = wrap(lambda slope: optimizer.step(weight * slope))
        for slope in torch.tensor([1, 1e-4]):
            step(slope)
        return weight.item()

    assert weight_after(compiled) == pytest.approx(weight_after(lambda step: step)) == pytest.approx(-2, abs=1e-3)
