"""An encoder with an MLP on top, as the algorithms that learn from replay use them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from trouper.arrays import State, on_host
from trouper.networks.encoder import Encoder, Inputs
from trouper.networks.mlp import Mlp
from trouper.networks.passes import Pass


class Trace(NamedTuple):
    features: Tensor  # with the encoder's graph, if it has one and is to learn
    mlp: Pass

    @property
    def outputs(self) -> Tensor:
        return self.mlp.outputs

    def of_actions(self, gradient: Tensor) -> Tensor:
        """From the outputs' gradient, that of the actions."""
        return self.mlp.backward(gradient, None, slice(self.features.shape[1], None))


class Tower(nn.Module):
    """Any `actions` join the encoder's features."""

    def __init__(self, encoder: Encoder, mlp: Mlp) -> None:
        super().__init__()
        self.encoder, self.mlp = encoder, mlp
        self.encoder_parameters: list[Tensor] = [p for p in encoder.parameters() if p.requires_grad]

    def forward(self, inputs: Inputs, actions: Tensor | None = None) -> Tensor:
        return self.mlp.forward(_joined(self.encoder.forward(inputs), actions))

    def run(
        self, inputs: Inputs, actions: Tensor | None = None, member: int | None = None, learning: bool = False
    ) -> Trace:
        """For a caller that has turned autograd off. Only a `learning` trace can give the parameters' gradients."""
        with torch.set_grad_enabled(learning):
            features = self.encoder.forward(inputs)
        return Trace(features, self.mlp.run(_joined(features, actions), member))

    def state(self) -> State:
        return dict(on_host(self.state_dict()))

    def load(self, state: State) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in state.items()})


def _joined(features: Tensor, actions: Tensor | None) -> Tensor:
    return features if actions is None else torch.cat([features, actions], 1)
