import pytest
import torch

from trouper.kernels import dense
from trouper.machine import one_thread
from trouper.networks import passes
from trouper.networks.mlp import Mlp


@pytest.fixture(autouse=True, params=[passes.Fused, passes.Layered])
def _each_kind_of_pass(request, monkeypatch):
    if request.param is passes.Layered:
        monkeypatch.setattr(dense, "_MOST_WEIGHTS", 0)
    with one_thread():
        assert isinstance(Mlp((3, 2), "tanh").requires_grad_(False).run(torch.zeros(1, 3)), request.param)
        yield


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


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(7, 16), (200, 100)])
def test_an_ensemble_is_its_members(layer_norm, rows, width):
    torch.manual_seed(0)
    mlp = Mlp((5, width, width, 2), "tanh", members=3, layer_norm=layer_norm)
    inputs, weighting = torch.randn(rows, 5, requires_grad=True), torch.randn(3, rows, 2) / rows

    def member(i):
        x = inputs
        for depth, layer in enumerate(mlp):
            if depth:
                x = (torch.nn.functional.layer_norm(x, (width,)) if layer_norm else x).tanh()
            x = x @ layer.weight[i].T + layer.bias[i]
        return x

    def gradients(outputs):
        return torch.autograd.grad((outputs * weighting).sum(), [inputs, *mlp.parameters()], allow_unused=True)

    expected = torch.stack([member(i) for i in range(3)])
    assert not torch.allclose(expected[0], expected[1])
    torch.testing.assert_close(mlp(inputs), expected)
    with torch.no_grad():
        torch.testing.assert_close(mlp.run(inputs.detach(), member=1).outputs, expected[1])
    torch.testing.assert_close(gradients(mlp(inputs)), wanted := gradients(expected))
    with torch.no_grad():
        torch.testing.assert_close(mlp.run(inputs).backward(weighting, None, slice(3, None)), wanted[0][:, 3:])
