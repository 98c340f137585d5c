"""A policy as one graph, from raw observations to the env's actions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trouper.actions import option_table, parts
from trouper.networks import distributions
from trouper.networks.env_actions import EnvActions
from trouper.networks.model import Model
from trouper.spaces import MASK

MEMORY, NEXT_MEMORY = "memory", "next_memory"


class Deployed(nn.Module):
    """Takes the most likely actions, as `Policy.act` does."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self._head, spaces = model, model.blueprint.head, model.spaces
        self._to_env, self._sizes = EnvActions(spaces.action), spaces.action.sizes
        self._table = torch.tensor(option_table(self._sizes))
        self.input_names = [leaf.name for leaf in spaces.leaves if not leaf.critic_only] + [MEMORY] * bool(model.memory)
        self.output_names = [".".join(map(str, ("action", *part.path))) for part in parts(spaces.action)]
        self.output_names += [NEXT_MEMORY] * bool(model.memory)

    def forward(self, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        model, head, given = self.model, self._head, dict(zip(self.input_names, values, strict=True))
        features, memory = model.advance(model.encode(given), given.get(MEMORY, values[0]))
        scores = model.scores(model.policy(features))
        if head.kind in ("squashed", "deterministic"):
            scores = scores[:, : head.actions].tanh()
        options = sum(self._sizes)
        columns = [scores[:, options:].double()] if scores.shape[1] > options else []
        if options:
            logits = distributions.by_choice(scores[:, :options], given.get(MASK), self._table)
            columns.insert(0, logits.argmax(2).double())
        return (*self._to_env.by_part(torch.cat(columns, 1)), *[memory] * bool(model.memory))
