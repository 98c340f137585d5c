"""A policy as one module, from raw observations to the env's actions. It computes in float64 only where they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trouper.actions import Group, parts
from trouper.devices.settings import DeviceSettings
from trouper.networks.env_actions import EnvActions
from trouper.networks.model_config import ModelConfig
from trouper.networks.torch_policy import TorchPolicy
from trouper.spaces import MASK, MASK_KEY
from trouper.weights import Weights

MEMORY, NEXT_MEMORY = "memory", "next_memory"


class Deployed(nn.Module):
    """Takes the most likely actions, as `Policy.act` does. Its inputs and outputs are flat lists, as a graph's are."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__()
        self.model = model = TorchPolicy(config, weights, DeviceSettings()).model
        self._to_env = EnvActions(model.spaces.action).narrowed()
        # Whole numbers of 32 bits or more may be too large for float32, until they have been standardised.
        self._narrow = {
            leaf.name for leaf in model.spaces.inputs if leaf.kind == "real" and leaf.numpy_dtype.itemsize < 4
        }
        for index, leaf in enumerate(model.spaces.inputs):
            if str(index) in model.observation_moments and (
                leaf.name in self._narrow or leaf.dtype in ("float32", "uint8")
            ):
                model.observation_moments[str(index)].float()
        self.input_names = [leaf.name for leaf in model.spaces.leaves if not leaf.critic_only]
        self.output_names = [".".join(map(str, ("action", *part.path))) for part in parts(model.spaces.action)]
        if model.memory:
            self.input_names.append(MEMORY)
            self.output_names.append(NEXT_MEMORY)
        self.eval()

    def forward(self, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return self.act(dict(zip(self.input_names, values, strict=True)))

    def act(self, given: dict[str, Tensor]) -> tuple[Tensor, ...]:
        model = self.model
        inputs = model.normalize({name: own.float() if name in self._narrow else own for name, own in given.items()})
        features, memory = model.advance(inputs, given.get(MEMORY, next(iter(given.values()))))
        actions = model.to_distribution(model.policy(features), inputs.mask).mode()
        outputs = self._to_env.by_part(actions[:, None] if model.is_discrete else actions)
        return (*outputs, memory) if model.memory else tuple(outputs)


class PolicyModule(nn.Module):
    """Maps a batch of raw observations to the env's actions, each nested as its space is.

    A recurrent policy also takes its memory [N, width], or None at an episode's start, and gives the next one too.
    """

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__()
        self.deployed, self._spaces = Deployed(config, weights), config.spaces
        self.eval()

    def forward(self, observations: Any, mask: Tensor | None = None, memory: Tensor | None = None) -> Any:
        model, action = self.deployed.model, self._spaces.action
        given = {leaf.name: self._tensor(leaf.find(observations, {})) for leaf in self._spaces.visible}
        for leaf in self._spaces.visible:
            if (shape := tuple(given[leaf.name].shape))[1:] != leaf.shape and not (leaf.size == 1 and len(shape) == 1):
                raise ValueError(f"{leaf.label} has shape {shape}; it needs a batch axis, and then {leaf.shape}")
        if mask is None and isinstance(observations, Mapping):
            mask = observations.get(MASK_KEY)
        if mask is not None:
            given[MASK] = self._tensor(mask).bool()
        if model.memory:
            rows = next(iter(given.values())).shape[0]
            given[MEMORY] = torch.zeros(rows, model.memory.width, device=model.device) if memory is None else memory
        outputs = iter(self.deployed.act(given))
        actions = action.nest(outputs) if isinstance(action, Group) else next(outputs)
        return (actions, next(outputs)) if model.memory else actions

    def _tensor(self, values: Any) -> Tensor:
        return (
            values
            if isinstance(values, Tensor)
            else torch.tensor(np.asarray(values), device=self.deployed.model.device)
        )
