import pickle

import pytest
import torch

from trouper.networks.array_mlp import array_mlp
from trouper.networks.mlp import Mlp


@pytest.mark.parametrize(("activation", "layer_norm"), [("tanh", False), ("relu", True), ("elu", False)])
@pytest.mark.parametrize("width", [20, 400], ids=["compiled", "too wide for that"])
def test_it_and_its_copy_give_what_torchs_layers_do(activation, layer_norm, width):
    torch.manual_seed(width)
    mlp = Mlp((5, width, width, 3), activation, layer_norm=layer_norm).requires_grad_(False)
    arrays = {f"policy.{name}": value.numpy() for name, value in mlp.state_dict().items()}
    network, mlp.plain = array_mlp(arrays, "policy", activation, layer_norm), True
    for own in (network, pickle.loads(pickle.dumps(network))):
        for x in (torch.randn(rows, 5) for rows in (0, 1, 600)):
            torch.testing.assert_close(torch.from_numpy(own(x.numpy())), mlp(x))
