import pytest
import torch
from guards import guarded_memory

from trouper.networks.encoder import Picture
from trouper.spaces import Leaf

PICTURES = [((4, 84, 84), "first"), ((45, 38, 3), "last"), ((2, 17, 23, 3), "last"), ((9, 7), "first")]


@pytest.mark.parametrize(
    ("shape", "channels", "dtype"), [*((*picture, torch.uint8) for picture in PICTURES), (*PICTURES[3], torch.float32)]
)
def test_features_and_gradients_are_torchs(shape, channels, dtype, cpu, monkeypatch):
    monkeypatch.setattr("trouper.accel.layers.this_cpu", lambda: cpu)
    torch.manual_seed(0)
    leaf = Leaf.model_construct(name="obs", kind="pixels", shape=shape, dtype="uint8", scale=255.0, channels=channels)
    encoder = Picture(leaf, "nature", bf16=False, kernels=True)
    for parameter in (parameters := list(encoder.parameters())):
        parameter.data += 0.01 * torch.randn_like(parameter)
    inputs = {"obs": torch.randint(256, (3, *leaf.input_shape), dtype=dtype)}
    gradient = torch.randn(3, encoder.width)

    def results():
        return (features := encoder(inputs)), *torch.autograd.grad(features, parameters, gradient)

    with guarded_memory(monkeypatch):
        found = results()
        with torch.no_grad():
            assert torch.equal(encoder(inputs), found[0])
    encoder._stack = None
    torch.testing.assert_close(found, results(), atol=1e-4, rtol=1e-4)
