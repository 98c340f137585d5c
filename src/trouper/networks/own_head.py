"""An action head of the user's, which turns the actor's features into a distribution."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trouper.distributions import Distribution, TorchDistribution
from trouper.errors import JobError
from trouper.networks.model_config import ModelConfig
from trouper.networks.own_modules import TRIAL_ROWS, Wrapper
from trouper.networks.settings import OwnModule


class OwnHead(Wrapper):
    def __init__(self, own: OwnModule, config: ModelConfig, features: int) -> None:
        action = config.spaces.action
        super().__init__(own, config, features, action.size)
        discrete = action.kind == "discrete"
        wanted = (torch.int64, (TRIAL_ROWS,)) if discrete else (torch.float32, (TRIAL_ROWS, config.spaces.columns))
        with torch.no_grad():
            distribution = self.forward(torch.zeros(TRIAL_ROWS, features), None)
            for actions in (distribution.mode(), distribution.sample()):
                if (actions.dtype, actions.shape) != wanted:
                    raise JobError(
                        f"for {TRIAL_ROWS} observations, the actions of {own.name} must be {wanted[0]} of shape "
                        f"{wanted[1]}; they are {actions.dtype} of shape {tuple(actions.shape)}",
                        own.key,
                    )

    def forward(self, features: Tensor, mask: Tensor | None) -> Distribution:
        with _without_validation():
            found = self.module(features, mask)
        if isinstance(found, Distribution):
            return found
        if not isinstance(found, torch.distributions.Distribution):
            message = f"{self._name} must give one of torch.distributions or trouper.distributions"
            raise JobError(f"{message}, not {type(found).__name__}", self._key)
        part: Any = found
        while part is not None:
            part._validate_args, part = False, getattr(part, "base_dist", None)
        return TorchDistribution(found)


@contextmanager
def _without_validation() -> Iterator[None]:
    """torch's checks read tensors in Python, which neither a recording nor an export can repeat."""
    usual = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(usual)
