"""Building the user's modules from a job, and checking what they give."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from trouper.errors import JobError
from trouper.networks.model_config import ModelConfig
from trouper.networks.settings import OwnModule

TRIAL_ROWS = 3  # of the batch with which a new module is tried


class Wrapper(nn.Module):
    """Holds a module of the user's. It stays in eval mode, so that the learner computes what the actors did."""

    def __init__(self, own: OwnModule, config: ModelConfig, *arguments: Any) -> None:
        super().__init__()
        self._name, self._key, self._bf16 = own.name, own.key, config.bf16
        module = config.code.find(own.name, own.key)(*arguments, **config.code.arguments(own.kwargs))
        if not isinstance(module, nn.Module):
            raise JobError(f"{own.name} must give a torch.nn.Module, not {type(module).__name__}", own.key)
        self.module = module.eval()
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):
                # cuDNN has a backward pass only in training mode. Without dropout, the two modes compute the same.
                layer.train().dropout = 0.0

    def train(self, mode: bool = True) -> Self:
        return self

    def _width_of(self, found: Any, takes: str) -> int:
        """Refuses anything but features for `TRIAL_ROWS` rows."""
        if not isinstance(found, Tensor):
            given = type(found).__name__
        elif found.dim() != 2 or len(found) != TRIAL_ROWS or found.dtype != torch.float32:
            given = f"{found.dtype} of shape {tuple(found.shape)}"
        else:
            return found.shape[1]
        message = f"{self._name} must map {takes} to float32 [N, features]; for {TRIAL_ROWS} it gave {given}"
        raise JobError(message, self._key)


def precision(bf16: bool, inputs: Tensor) -> AbstractContextManager[object]:
    # A graph would go on reading a cached cast after the weights had changed.
    return torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False) if bf16 else nullcontext()
