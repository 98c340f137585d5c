import copy
import pickle

import numpy as np
import pytest
import torch
from guards import guarded_memory
from rig import Rig, small_job

from trouper.kernels.code import this_cpu
from trouper.machine import one_thread
from trouper.networks.mlp import Mlp
from trouper.networks.passes import Fused, Layered

CASES = [
    ((1, 1), "relu", {}),
    ((17, 70, 9, 3), "tanh", {}),
    ((5, 128, 33, 19), "elu", {"members": 3, "layer_norm": True}),
]


@pytest.mark.parametrize(("sizes", "activation", "options"), CASES)
@torch.no_grad()
def test_it_equals_torch_in_float64_and_stays_inside_its_arrays(sizes, activation, options, cpu, monkeypatch):
    torch.manual_seed(0)
    mlp, columns = Mlp(sizes, activation, **options), slice(sizes[0] // 2, None)
    shape, wide = mlp._shape._replace(cpu=cpu), [parameter.double() for parameter in mlp.in_order]
    for rows in (1, 7, 96, 203):
        exact = Layered(shape, False, x := torch.randn(rows, sizes[0]).double(), wide)
        gradient, wanted = torch.randn_like(exact.outputs) / rows, [torch.empty_like(own) for own in wide]
        of_inputs = exact.backward(gradient, wanted, columns)
        with guarded_memory(monkeypatch) as guarded:
            parameters, into = [guarded(own) for own in wide], [guarded(own) for own in wide]
            run = Fused(shape, guarded(x), parameters, keep=True)
            found = [run.outputs, run.backward(guarded(gradient), into, columns), *into]
            assert torch.equal(Fused(shape, guarded(x), parameters, keep=False).outputs, run.outputs)
        torch.testing.assert_close(found, [own.float() for own in (exact.outputs, of_inputs, *wanted)])


@pytest.mark.parametrize(("sizes", "activation", "options"), CASES[1:])
@torch.no_grad()
def test_skipping_rows_with_no_gradient_changes_no_bit_of_the_inputs(sizes, activation, options, cpu, monkeypatch):
    torch.manual_seed(0)
    mlp = Mlp(sizes, activation, **options)
    with guarded_memory(monkeypatch) as guarded:
        run = Fused(mlp._shape._replace(cpu=cpu), guarded(torch.randn(203, sizes[0])), mlp.in_order, keep=True)
        for share in (0, 0.03, 0.3, 1):
            gradient = guarded(torch.randn_like(run.outputs) * (torch.rand_like(run.outputs) < share))
            of_every_row = run.backward(gradient, [torch.empty_like(own) for own in mlp.in_order], slice(1, None))
            assert torch.equal(run.backward(gradient, None, slice(1, None)), of_every_row)
            assert of_every_row.any() == (share > 0)


@torch.no_grad()
def test_a_row_has_the_same_bits_in_any_batch_and_any_width_of_vector(cpu):
    torch.manual_seed(0)
    mlp, x = Mlp(*CASES[1][:2]), torch.randn(203, 17)
    x[5, 3] = torch.nan
    whole = Fused(mlp._shape._replace(cpu=this_cpu()), x, mlp.in_order, keep=False).outputs
    pieces = [Fused(mlp._shape._replace(cpu=cpu), some, mlp.in_order, keep=False).outputs for some in x.split(11)]
    torch.testing.assert_close(torch.cat(pieces), whole, atol=0, rtol=0, equal_nan=True)
    assert whole.isnan().any(1).nonzero().tolist() == [[5]]


def test_inputs_of_the_wrong_width_are_refused():
    with one_thread(), pytest.raises(ValueError, match="an MLP of 3 inputs"):
        Mlp((3, 2), "tanh")(torch.zeros(4, 2))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copy_of_an_actors_network_outlives_it(copied):
    rig = Rig(small_job("CartPole-v1"))
    network, x = rig.plan.setup.blueprint.policy(rig.learner.weights())._policy, np.ones((3, 4), np.float32)
    expected, twin = network(x), copied(network)
    network._weights[:] = np.nan
    np.testing.assert_array_equal(twin(x), expected)
