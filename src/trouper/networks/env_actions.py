"""`Action.to_env` in torch, for tensor envs and exported graphs."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from trouper.actions import Action, Choices, Group, MultiChoices, Part, Ranges, parts


class EnvActions(nn.Module):
    def __init__(self, action: Action) -> None:
        super().__init__()
        self._action, self._parts = action, nn.ModuleList(map(_Part, parts(action)))

    def forward(self, actions: Tensor) -> Any:
        """From the policy's actions to the env's, nested as its space is. They are the env's to overwrite."""
        values = self.by_part(actions.reshape(len(actions), -1))
        return self._action.nest(iter(values)) if isinstance(self._action, Group) else values[0]

    def narrowed(self) -> Self:
        """From now on it scales in float32 each Box whose values fit that, since many runtimes have no float64."""
        for module, part in zip(self._parts, parts(self._action), strict=True):
            if isinstance(part.action, Ranges) and part.action.dtype != "float64":
                bounds = np.abs(part.action.limits)
                if part.action.dtype.startswith("float") or bounds.max() <= 2**24:
                    module.float()
        return self

    def by_part(self, actions: Tensor) -> list[Tensor]:
        return [part.forward(actions) for part in self._parts]


class _Part(nn.Module):
    numbers: Tensor

    def __init__(self, part: Part) -> None:
        super().__init__()
        self._columns, self._action = part.columns, (action := part.action)
        starts = action.starts if isinstance(action, MultiChoices) else getattr(action, "start", None)
        self.register_buffer("numbers", torch.tensor(np.array(getattr(action, "mapping", starts))), persistent=False)

    def forward(self, actions: Tensor) -> Tensor:
        action, columns = self._action, actions[:, self._columns]
        dtype = getattr(torch, action.dtype)
        if isinstance(action, Choices | MultiChoices):
            shape = action.shape if isinstance(action, MultiChoices) else ()
            return (columns.long() + self.numbers).to(dtype).reshape(-1, *shape)
        centre, reach, low, high = self.numbers.unbind()
        values = torch.minimum(torch.maximum(columns * reach + centre, low), high)
        return (values if dtype.is_floating_point else values.round()).to(dtype).reshape(-1, *action.shape)
