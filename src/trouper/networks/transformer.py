"""A Transformer-XL (Dai et al., 2019, arXiv:1901.02860) as a recurrent core, and the block that it is made of."""

import torch
from torch import Tensor, nn

_UNSEEN = -1e9  # the logit of a key that a query may not attend to
# Adam moves a parameter by about its rate a step, and singling out one distance takes a logit of several units.
_DISTANCE_GAIN = 16


class AttentionBlock(nn.Module):
    """Multi-head attention and then an MLP, each with its layer normalisation inside the residual branch.

    That order is what makes Transformers stable in RL (Parisotto et al., 2020, arXiv:1910.06764).
    """

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        if size % heads:
            raise ValueError(f"a Transformer's size, {size}, must be a multiple of its number of heads, {heads}")
        self._heads, self.norm = heads, nn.LayerNorm(size)
        self.query, self.key_and_value, self.output = (nn.Linear(size, size * count) for count in (1, 2, 1))
        self.mlp = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size))

    def forward(self, x: Tensor, queries: int, is_seen: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        """The last `queries` of x [N, keys, size] attend to those that `is_seen` [N, queries, keys] marks.

        `bias` [heads, queries, keys] is added to the logits.
        """
        normalised = self.norm(x)
        query = self._by_head(self.query(normalised[:, -queries:]))
        key, value = map(self._by_head, self.key_and_value(normalised).chunk(2, 2))
        logits = query @ key.transpose(2, 3) * query.shape[3] ** -0.5 + bias
        attended = logits.masked_fill(~is_seen[:, None], _UNSEEN).softmax(3) @ value
        x = x[:, -queries:] + self.output(attended.transpose(1, 2).flatten(2))
        outputs: Tensor = x + self.mlp(x)
        return outputs

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[1], self._heads, x.shape[2] // self._heads).transpose(1, 2)


class Transformer(nn.Module):
    """Each layer attends to its own inputs at this step and at the `context` before it, within the episode.

    The hidden state holds those earlier inputs, each with a flag that is 0 before the episode's start. As in
    Transformer-XL, it gets no gradient. A head has a learned bias for each distance, in place of absolute positions.
    """

    can_unroll = True

    def __init__(self, inputs: int, size: int, context: int = 32, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Linear(inputs, size), nn.LayerNorm(size)
        self.blocks = nn.ModuleList(AttentionBlock(size, heads) for _ in range(layers))
        self.distance_biases = nn.Parameter(torch.zeros(layers, heads, context + 1))
        self._context, self._size = context, size
        self.width, self.features = context * (layers * size + 1), inputs + size

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        past = self._by_step(state)
        outputs, kept = self._run(x[:, None], past)
        newest = nn.functional.pad(torch.cat(kept, 2), (0, 1), value=1)
        return torch.cat([x, outputs[:, 0]], 1), torch.cat([past[:, 1:], newest], 1).flatten(1)

    def unroll(self, x: Tensor, state: Tensor) -> Tensor:
        return self._run(x.transpose(0, 1), self._by_step(state))[0].transpose(0, 1)

    def forward(self, x: Tensor, fresh: Tensor) -> Tensor:
        """Maps sequences [N, length, inputs] that have no past to [N, length, size].

        No row attends past one that is `fresh` [N, length], since that begins an episode.
        """
        episodes = fresh.long().cumsum(1)
        past = x.new_zeros(x.shape[0], 0, len(self.blocks) * self._size + 1)
        return self._run(x, past, episodes[:, :, None] == episodes[:, None, :])[0]

    def _by_step(self, state: Tensor) -> Tensor:
        return state.reshape(-1, self._context, self.width // self._context)

    def _run(self, x: Tensor, past: Tensor, is_allowed: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """Gives the outputs, and each layer's inputs."""
        length, earlier = int(x.shape[1]), int(past.shape[1])
        places = torch.arange(earlier + length, device=x.device)
        distances = places[earlier:, None] - places
        at_distance = (distances[:, :, None] == torch.arange(self._context + 1, device=x.device)).float()
        if is_allowed is None:
            is_allowed = nn.functional.pad(past[:, None, :, -1], (0, length), value=1) > 0
        is_seen = is_allowed & (distances >= 0) & (distances <= self._context)
        hidden, kept = self.embedding(x), []
        for layer, block in enumerate(self.blocks):
            kept.append(hidden)
            cached = past[:, :, layer * self._size : (layer + 1) * self._size]
            bias = (at_distance @ (_DISTANCE_GAIN * self.distance_biases[layer]).t()).permute(2, 0, 1)
            hidden = block(torch.cat([cached, hidden], 1) if earlier else hidden, length, is_seen, bias)
        return self.norm(hidden), kept
