"""A policy as one graph, from raw observations to the env's actions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trouper.actions import Choices, MultiChoices, Part, option_table, parts
from trouper.networks import distributions
from trouper.networks.model import Model
from trouper.spaces import MASK

MEMORY, NEXT_MEMORY = "memory", "next_memory"


class Deployed(nn.Module):
    """Takes the most likely actions, as `Policy.act` does."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self._head, spaces = model, model.blueprint.head, model.spaces
        self._parts, self._sizes = parts(spaces.action), spaces.action.sizes
        self._table = torch.tensor(option_table(self._sizes))
        self.input_names = [leaf.name for leaf in spaces.leaves if not leaf.critic_only] + [MEMORY] * bool(model.memory)
        self.output_names = [".".join(map(str, ("action", *part.path))) for part in self._parts]
        self.output_names += [NEXT_MEMORY] * bool(model.memory)

    def forward(self, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        model, head, given = self.model, self._head, dict(zip(self.input_names, values, strict=True))
        features, memory = model.advance(model.encode(given), given.get(MEMORY, values[0]))
        scores = model.policy(features)
        if head.kind == "greedy":
            scores = distributions.expected_returns(distributions.return_outputs(scores, head), head)
        elif head.kind in ("squashed", "deterministic"):
            scores = scores[:, : head.actions].tanh()
        options = sum(self._sizes)
        columns = [scores[:, options:].double()] if scores.shape[1] > options else []
        if options:
            logits = distributions.by_choice(scores[:, :options], given.get(MASK), self._table)
            columns.insert(0, logits.argmax(2).double())
        actions = torch.cat(columns, 1)
        return (*(_to_env(part, actions[:, part.columns]) for part in self._parts), *[memory] * bool(model.memory))


def _to_env(part: Part, columns: Tensor) -> Tensor:
    action = part.action
    dtype = getattr(torch, action.dtype)
    if isinstance(action, Choices):
        return (columns[:, 0].long() + action.start).to(dtype)
    if isinstance(action, MultiChoices):
        return (columns.long() + torch.tensor(action.starts)).to(dtype).reshape(-1, *action.shape)
    centre, reach, low, high = (torch.tensor(values.tolist(), dtype=torch.float64) for values in action.mapping)
    values = torch.minimum(torch.maximum(columns * reach + centre, low), high)
    return (values if dtype.is_floating_point else values.round()).to(dtype).reshape(-1, *action.shape)
