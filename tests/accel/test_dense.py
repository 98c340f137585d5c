import copy
import pickle

import numpy as np
import pytest
import torch
from guards import guarded_memory
from rig import Rig, small_job

from trouper.accel.calls import differentiating
from trouper.accel.kernels.compiler import this_cpu
from trouper.accel.layers import dense_layers
from trouper.networks.mlp import Mlp
from trouper.networks.policies import acting_policy

CASES = [
    ((1, 1), "relu", {}),
    ((17, 70, 9, 3), "tanh", {}),
    ((5, 128, 33, 19), "elu", {"members": 3, "layer_norm": True}),
    ((3, 37, 2), "gelu", {}),
    ((9, 128, 141, 1), "relu", {"members": 2}),
    ((70, 64, 75, 67), "relu", {}),
    ((4, 130, 64, 2), "relu", {"layer_norm": True}),
]


def kernel(mlp, cpu, x, parameters=None, constants=0):
    shape = mlp._kernel_shape._replace(cpu=cpu)
    return dense_layers(shape, mlp._plainly, x, parameters or list(mlp.parameters()), constants)


@pytest.mark.parametrize(("sizes", "activation", "options"), CASES)
def test_it_equals_torch_in_float64_and_stays_inside_its_arrays(sizes, activation, options, cpu, monkeypatch):
    torch.manual_seed(0)
    mlp = Mlp(sizes, activation, **options)
    for rows in (1, 7, 96, 203):
        wide = [own.detach().double().requires_grad_() for own in (torch.randn(rows, sizes[0]), *mlp.parameters())]
        exact = mlp._plainly(wide[0], wide[1:])
        gradient = torch.randn_like(exact) / rows
        with guarded_memory(monkeypatch) as guarded:
            x, *parameters = leaves = [guarded(own.detach()).requires_grad_() for own in wide]
            outputs = kernel(mlp, cpu, x, parameters)
            found = [outputs, *torch.autograd.grad(outputs, leaves, guarded(gradient))]
            with torch.no_grad():
                assert torch.equal(kernel(mlp, cpu, x, parameters), outputs)
        torch.testing.assert_close(found, [own.float() for own in (exact, *torch.autograd.grad(exact, wide, gradient))])


@pytest.mark.parametrize(("sizes", "activation", "options"), CASES[1:])
def test_skipping_rows_with_no_gradient_changes_no_bit_of_the_inputs(sizes, activation, options, cpu, monkeypatch):
    torch.manual_seed(0)
    mlp = Mlp(sizes, activation, **options)
    with guarded_memory(monkeypatch) as guarded:
        outputs = kernel(mlp, cpu, x := guarded(torch.randn(203, sizes[0])).requires_grad_())
        for share in (0, 0.03, 0.3, 1):
            gradient = guarded(torch.randn_like(outputs) * (torch.rand_like(outputs) < share))
            (every_row,) = torch.autograd.grad(outputs, x, gradient, retain_graph=True)
            with differentiating([x]):
                assert torch.equal(torch.autograd.grad(outputs, x, gradient, retain_graph=True)[0], every_row)
            assert every_row.any() == (share > 0)


@pytest.mark.parametrize(("sizes", "activation", "options"), [CASES[2], CASES[5]])
def test_constant_inputs_get_no_gradient_and_the_others_get_theirs(sizes, activation, options, cpu, monkeypatch):
    torch.manual_seed(0)
    mlp, constants = Mlp(sizes, activation, **options), sizes[0] - 3
    with guarded_memory(monkeypatch) as guarded:
        x = guarded(torch.randn(203, sizes[0])).requires_grad_()
        with differentiating([x]):
            whole, part = (torch.autograd.grad(kernel(mlp, cpu, x, constants=n).sum(), x)[0] for n in (0, constants))
    assert not part[:, :constants].any()
    torch.testing.assert_close(part[:, constants:], whole[:, constants:])


@pytest.mark.parametrize(("sizes", "activation"), [CASES[1][:2], ((17, 128, 141, 2), "relu")])
@torch.no_grad()
def test_a_row_has_the_same_bits_in_any_batch_and_any_width_of_vector(sizes, activation, cpu):
    torch.manual_seed(0)
    mlp, x = Mlp(sizes, activation), torch.randn(203, 17)
    x[5, 3] = torch.nan
    whole, pieces = kernel(mlp, this_cpu(), x), [kernel(mlp, cpu, some) for some in x.split(11)]
    torch.testing.assert_close(torch.cat(pieces), whole, atol=0, rtol=0, equal_nan=True)
    assert whole.isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copy_of_an_actors_network_outlives_it(copied):
    rig = Rig(small_job("CartPole-v1"))
    network, x = acting_policy(rig.plan.setup.model_config, rig.learner.weights())._policy, np.ones((3, 4), np.float32)
    expected, twin = network(x), copied(network)
    network._weights[:] = np.nan
    np.testing.assert_array_equal(twin(x), expected)
