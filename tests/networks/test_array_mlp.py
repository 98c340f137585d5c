import pickle

import pytest
import torch

from trouper.networks.array_mlp import array_mlp
from trouper.networks.mlp import ACTIVATIONS, Mlp


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kernels", [True, False])
def test_it_and_its_copy_give_what_torchs_layers_do(activation, kernels):
    torch.manual_seed(0)
    layer_norm = activation in ("relu", "silu")
    mlp = Mlp((5, 20, 20, 3), activation, layer_norm=layer_norm, kernels=False).requires_grad_(False)
    arrays = {f"policy.{name}": value.numpy() for name, value in mlp.state_dict().items()}
    network = array_mlp(arrays, "policy", activation, layer_norm, kernels)
    for own in (network, pickle.loads(pickle.dumps(network))):
        for x in (4 * torch.randn(rows, 5) for rows in (0, 1, 600)):
            torch.testing.assert_close(torch.from_numpy(own(x.numpy())), mlp(x))
