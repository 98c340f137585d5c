"""An encoder with an MLP on top, as the algorithms that learn from replay use them."""

import torch
from torch import Tensor, nn

from trouper.arrays import State
from trouper.networks.encoder import Encoder, Inputs
from trouper.networks.mlp import Mlp


class Tower(nn.Module):
    """Any `actions` join the encoder's features."""

    def __init__(self, encoder: Encoder, mlp: Mlp) -> None:
        super().__init__()
        self.encoder, self.mlp = encoder, mlp

    def forward(self, inputs: Inputs, actions: Tensor | None = None) -> Tensor:
        return self.mlp.forward(_joined(self.encoder.forward(inputs), actions))

    def frozen(self, inputs: Inputs, actions: Tensor | None = None, member: int | None = None) -> Tensor:
        """With gradients for `actions` alone."""
        with torch.no_grad():
            features = self.encoder.forward(inputs)
        return self.mlp.frozen(_joined(features, actions), member)

    def state(self) -> State:
        return {name: tensor.numpy().copy() for name, tensor in self.state_dict().items()}

    def load(self, state: State) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in state.items()})


def _joined(features: Tensor, actions: Tensor | None) -> Tensor:
    return features if actions is None else torch.cat([features, actions], 1)
