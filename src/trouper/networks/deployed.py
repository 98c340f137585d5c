"""A policy as one graph, from raw observations to the env's actions."""

from collections.abc import Sequence

from torch import Tensor, nn

from trouper.actions import parts
from trouper.networks.env_actions import EnvActions
from trouper.networks.model import Model

MEMORY, NEXT_MEMORY = "memory", "next_memory"


class Deployed(nn.Module):
    """Takes the most likely actions, as `Policy.act` does."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self._to_env = model, EnvActions(model.spaces.action)
        self.input_names = [leaf.name for leaf in model.spaces.leaves if not leaf.critic_only]
        self.output_names = [".".join(map(str, ("action", *part.path))) for part in parts(model.spaces.action)]
        if model.memory:
            self.input_names.append(MEMORY)
            self.output_names.append(NEXT_MEMORY)

    def forward(self, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        model, given = self.model, dict(zip(self.input_names, values, strict=True))
        inputs = model.normalize(given)
        features, memory = model.advance(inputs, given.get(MEMORY, values[0]))
        actions = model.to_distribution(model.policy(features), inputs.mask).mode()
        outputs = self._to_env.by_part((actions[:, None] if model.is_discrete else actions).double())
        return (*outputs, memory) if model.memory else tuple(outputs)
