"""An encoder for a padded set of entities, whose order doesn't matter."""

import torch
from torch import Tensor, nn

from trouper.networks.transformer import AttentionBlock
from trouper.spaces import Leaf

_SIZE, _HEADS = 64, 4


class Entities(nn.Module):
    """The entities attend to each other, and are then pooled by their mean and by their maximum.

    Each is joined to the observation's `flat` features first, since those may say which entities matter.
    """

    def __init__(self, leaf: Leaf, flat_features: int) -> None:
        super().__init__()
        self._name, self._has_flat = leaf.name, flat_features > 0
        inputs = leaf.input_shape[1] + flat_features
        self.embedding = nn.Sequential(nn.Linear(inputs, _SIZE), nn.ReLU(), nn.Linear(_SIZE, _SIZE))
        self.block = AttentionBlock(_SIZE, _HEADS)
        self.width = 2 * _SIZE + 1

    def forward(self, parts: dict[str, Tensor]) -> Tensor:
        entities = parts[self._name]
        most, is_present = int(entities.shape[1]), entities[:, :, -1:]
        if self._has_flat:
            entities = torch.cat([entities, parts["flat"][:, None].expand(-1, most, -1)], 2)
        features = self.block(self.embedding(entities), most, is_present.transpose(1, 2) > 0).relu() * is_present
        count = is_present.sum(1)
        return torch.cat([features.sum(1) / count.clamp(min=1), features.amax(1), (1 + count).log()], 1)
