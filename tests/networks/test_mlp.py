import pytest
import torch

from trouper.networks.mlp import Mlp


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
@pytest.mark.parametrize(("rows", "sizes"), [(1, (3, 2)), (7, (5, 16, 8, 1)), (600, (4, 256, 256, 3))])
def test_the_written_out_backward_pass_matches_autograd(activation, rows, sizes):
    torch.manual_seed(0)
    mlp = Mlp(sizes, activation, last_gain=1)
    for layer in mlp:
        torch.nn.init.normal_(layer.bias)
    inputs, weighting = torch.randn(rows, sizes[0], requires_grad=True), torch.randn(rows, sizes[-1]) / rows
    expected = inputs.double()
    for depth, layer in enumerate(mlp):
        expected = getattr(torch.nn.functional, activation)(expected) if depth else expected
        expected = expected @ layer.weight.double().T + layer.bias
    outputs, leaves = mlp(inputs), [inputs, *mlp.parameters()]
    torch.testing.assert_close(outputs, expected.float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        torch.autograd.grad((outputs * weighting).sum(), leaves),
        torch.autograd.grad((expected * weighting).sum(), leaves),
    )
