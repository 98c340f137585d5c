import pytest
import torch

from trouper.networks.convolutions import CONVOLUTIONS, nature


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("sides", [(5, 5), (13, 40), (14, 15), (35, 35), (36, 39), (64, 47), (84, 84)])
def test_every_pixel_reaches_the_features(name, sides):
    torch.manual_seed(0)
    layers, width = CONVOLUTIONS[name](2, *sides)
    pictures = torch.rand(4, 2, *sides, requires_grad=True)
    features = layers(pictures)
    assert features.shape == (4, width)
    assert torch.autograd.grad(features.sum(), pictures)[0].abs().sum((0, 1)).all()


def test_at_ataris_size_it_is_the_papers_network():
    counts = [parameter.numel() for parameter in nature(4, 84, 84)[0].parameters()][::2]
    assert counts == [32 * 4 * 8 * 8, 64 * 32 * 4 * 4, 64 * 64 * 3 * 3, 512 * 64 * 7 * 7]
