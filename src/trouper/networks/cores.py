"""Recurrent cores: an LSTM, a GRU, a Transformer, or the user's own."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trouper.errors import JobError
from trouper.networks.model_config import ModelConfig
from trouper.networks.own_modules import TRIAL_ROWS, Wrapper
from trouper.networks.settings import OwnModule
from trouper.networks.transformer import Transformer


class Core(Protocol):
    """A recurrent layer, whose hidden state [N, width] is all zeros at an episode's start.

    Its features are its inputs and its outputs side by side, so that a reaction need not go through it.
    """

    width: int
    features: int
    can_unroll: bool

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the features of one step, and the next hidden state."""

    def unroll(self, x: Tensor, state: Tensor) -> Tensor:
        """Gives the outputs for whole sequences [length, N, inputs], none of which crosses an episode's end."""


def new_core(config: ModelConfig, inputs: int) -> Core | None:
    network = config.network
    if own := network.own("memory"):
        return OwnCore(own, config, inputs)
    if network.memory == "transformer":
        return Transformer(inputs, network.memory_size, **network.transformer.model_dump())
    return None if network.memory == "none" else GatedCore(network.memory, inputs, network.memory_size)


class GatedCore(nn.Module):
    """An LSTM or a GRU. An LSTM's hidden state is its output and then its cell."""

    can_unroll = True

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self._lstm = kind == "lstm"
        self.cell: nn.RNNBase = nn.LSTM(inputs, size) if self._lstm else nn.GRU(inputs, size)
        self.width, self.features = size * (2 if self._lstm else 1), inputs + size
        input_weight, own_weight, input_bias, own_bias = self.cell.parameters()
        nn.init.normal_(input_weight, std=inputs**-0.5)
        for gate in own_weight.data.split(size):
            nn.init.orthogonal_(gate)
        nn.init.zeros_(own_bias)
        input_bias.data[size : 2 * size] = 1  # the gate that keeps the old state, in both kinds

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if not x.is_cpu:
            return self._fused_step(x, state)
        input_weight, own_weight, input_bias, own_bias = self.cell.parameters()
        output = state[:, : self.cell.hidden_size]
        given = nn.functional.linear(x, input_weight, input_bias)
        own = nn.functional.linear(output, own_weight, own_bias)
        if self._lstm:
            write, keep, update, read = (given + own).chunk(4, 1)
            cell = keep.sigmoid() * state[:, self.cell.hidden_size :] + write.sigmoid() * update.tanh()
            output = read.sigmoid() * cell.tanh()
            state = torch.cat([output, cell], 1)
        else:
            (read, keep, update), (own_read, own_keep, own_update) = given.chunk(3, 1), own.chunk(3, 1)
            update = (update + (read + own_read).sigmoid() * own_update).tanh()
            state = output = update + (keep + own_keep).sigmoid() * (output - update)
        return torch.cat([x, output], 1), state

    def unroll(self, x: Tensor, state: Tensor) -> Tensor:
        first = tuple(half.contiguous() for half in state[None].chunk(2, 2)) if self._lstm else state[None]
        outputs: Tensor = self.cell(x, first)[0]
        return outputs

    def _fused_step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """On a GPU, torch's cells are two products and one kernel, where the gates above would be a dozen."""
        if self._lstm:
            halves = [half.contiguous() for half in state.chunk(2, 1)]
            output, cell = torch.lstm_cell(x, halves, *self.cell.parameters())
            state = torch.cat([output, cell], 1)
        else:
            state = output = torch.gru_cell(x, state, *self.cell.parameters())
        return torch.cat([x, output], 1), state


class OwnCore(Wrapper):
    """The user's core. A last column of the hidden state is 0 until the first step, which takes `initial_state`."""

    module: Any

    def __init__(self, own: OwnModule, config: ModelConfig, inputs: int) -> None:
        super().__init__(own, config, inputs, config.network.memory_size)
        self._size, self.can_unroll = config.network.memory_size, hasattr(self.module, "unroll")
        with torch.no_grad():
            first = self._initial_state(torch.zeros(TRIAL_ROWS, inputs))
            if not isinstance(first, Tensor) or first.dim() != 1:
                raise JobError(f"{own.name}.initial_state() must give one hidden state, as a tensor [size]", own.key)
            outputs, state = self._step(torch.zeros(TRIAL_ROWS, inputs), first.repeat(TRIAL_ROWS, 1))
        self.features = inputs + self._width_of(outputs, "a step's inputs and hidden state")
        if not isinstance(state, Tensor) or state.shape != (TRIAL_ROWS, len(first)):
            raise JobError(f"{own.name} must give its next hidden state as one tensor [N, {len(first)}]", own.key)
        self.width = len(first) + 1

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        outputs, state = self._step(x.clone(), self._own_state(state))
        return torch.cat([x, outputs], 1), nn.functional.pad(state, (0, 1), value=1)

    def unroll(self, x: Tensor, state: Tensor) -> Tensor:
        outputs: Tensor = self.module.unroll(x, self._own_state(state))
        return outputs

    def _step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """A cell such as `nn.GRUCell` is called itself, and its output is its state."""
        found = getattr(self.module, "step", self.module)(x, state)
        return found if isinstance(found, tuple) and len(found) == 2 else (found, found)

    def _initial_state(self, like: Tensor) -> Any:
        return self.module.initial_state() if hasattr(self.module, "initial_state") else like.new_zeros(self._size)

    def _own_state(self, state: Tensor) -> Tensor:
        return torch.where(state[:, -1:] > 0, state[:, :-1], self._initial_state(state).to(state.device))
