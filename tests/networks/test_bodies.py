import copy

import pytest
import torch
from torch import nn

from trouper.machine import one_thread
from trouper.networks import BatchNorm, Mlp, Target
from trouper.networks.mlp import ACTIVATIONS


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    torch.manual_seed(0)
    with one_thread():
        yield


def by_hand(mlp, x, activation, member=..., layer_norm=False):
    x = x.double()
    for depth, layer in enumerate(mlp):
        if depth:
            x = getattr(nn.functional, activation)(nn.functional.layer_norm(x, x.shape[1:]) if layer_norm else x)
        x = x @ layer.weight[member].double().T + layer.bias[member]
    return x.float()


def assert_same(found, expected, leaves):
    weighting = torch.randn_like(found) / found.shape[-2]
    gradients = [torch.autograd.grad((own * weighting).sum(), leaves) for own in (found, expected)]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kernels", [True, False])
def test_an_mlp_and_its_gradients_are_those_of_its_layers(activation, kernels):
    mlp, x = Mlp((5, 16, 8, 2), activation, last_gain=1, kernels=kernels), (2 * torch.randn(7, 5)).requires_grad_()
    assert ("Dense" in type(mlp(x).grad_fn).__name__) == kernels
    assert_same(mlp(x), by_hand(mlp, x, activation), [x, *mlp.parameters()])


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("kernels", [True, False])
def test_an_ensemble_is_its_members(layer_norm, kernels):
    mlp, x = Mlp((5, 100, 100, 2), "silu", members=3, layer_norm=layer_norm, kernels=kernels), torch.randn(200, 5)
    expected = torch.stack([by_hand(mlp, x.requires_grad_(), "silu", i, layer_norm) for i in range(3)])
    assert not torch.allclose(expected[0], expected[1])
    assert_same(mlp(x), expected, [x, *mlp.parameters()])


def test_second_derivatives_and_torchs_function_transforms_see_through_the_kernel():
    mlp, x = Mlp((3, 8, 3), "tanh"), torch.randn(5, 3, requires_grad=True)

    def penalty(network):
        (slopes,) = torch.autograd.grad(network(network(x)).sum(), x, create_graph=True)
        return slopes.square()

    assert_same(penalty(mlp), penalty(lambda x: by_hand(mlp, x, "tanh")), [own.weight for own in mlp])
    jacobians = [torch.func.jacrev(network)(x) for network in (mlp, lambda x: by_hand(mlp, x, "tanh"))]
    torch.testing.assert_close(*jacobians)


def test_a_layer_that_is_hooked_replaced_or_resized_takes_effect():
    mlp, x = Mlp((3, 8, 2), "relu"), torch.randn(5, 3)
    hook = mlp[1].register_forward_hook(lambda layer, inputs, outputs: outputs + 1)
    torch.testing.assert_close(mlp(x), by_hand(mlp, x, "relu") + 1)
    hook.remove()
    mlp[1].weight, mlp[1].bias = nn.Parameter(torch.randn(4, 8)), nn.Parameter(torch.randn(4))
    torch.testing.assert_close(mlp(x), by_hand(mlp, x, "relu"))
    mlp[1] = nn.Identity()
    assert mlp(x).shape == (5, 8)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        Mlp((3, 2), "tanh")(torch.zeros(4, 2))


def test_batch_statistics_are_used_only_while_learning_and_a_target_copies_them():
    network, x = nn.Sequential(nn.Linear(2, 2), BatchNorm(2, momentum=1)), 5 + torch.randn(64, 2)
    target, first = Target(network), copy.deepcopy(network[0].weight)
    with torch.no_grad():
        torch.testing.assert_close(network(x), network[0](x), atol=1e-4, rtol=1e-4)
    assert network(x).mean(0).abs().max() < 1e-5
    network[0].weight.data += 1
    target.update(0.25)
    torch.testing.assert_close(target.network[0].weight, first + 0.25)
    assert torch.equal(target.network[1].running_mean, network[1].running_mean)
    assert network[1].running_mean.abs().min() > 0
