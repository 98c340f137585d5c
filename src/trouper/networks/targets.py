"""Slow copies of networks."""

import copy
import math
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from trouper.distributions import Distribution
from trouper.networks.encoder import Inputs
from trouper.networks.model import Model
from trouper.networks.team_model import TeamModel

N = TypeVar("N", bound=nn.Module)


class Target(Generic[N]):
    """A target network: a copy in eval mode, which takes no gradient steps. Call it as you would the original."""

    def __init__(self, online: N) -> None:
        self._online, self.network = online, _frozen_copy(online)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    @torch.no_grad()
    def update(self, tau: Tensor | float) -> None:
        """Moves each parameter `tau` of the way to the original's, and copies any batch statistics."""
        _move_parameters(self.network, self._online, tau)
        for own, online in zip(self.network.buffers(), self._online.buffers(), strict=True):
            if own is not online:
                own.copy_(online)

    def state_dict(self) -> dict[str, Tensor]:
        """Gives all that it doesn't share with the original."""
        online, own = self._online.state_dict(keep_vars=True), self.network.state_dict(keep_vars=True)
        return {name: tensor.detach() for name, tensor in own.items() if tensor is not online.get(name)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        shared = self.network.state_dict().keys() - self.state_dict().keys()
        self.network.load_state_dict({name: self._online.state_dict()[name] for name in shared} | state)


class PolicyAverage:
    """A slow average of a policy, for it to be pulled towards (Sokota et al., 2023, arXiv:2206.05825).

    In a game, gradient steps circle around an equilibrium. The pull damps that, and since the average follows the
    policy, it leaves no bias, as an entropy bonus would.
    """

    def __init__(self, model: Model, steps: int) -> None:
        """It closes 63% of its gap to the policy in `steps` env steps."""
        self._model, self._average, self._steps = model, _frozen_copy(model), steps
        # As a Python number, it would make a compiled function record itself again each round.
        self._updated_at = torch.tensor(-math.inf, dtype=torch.float64)

    def __call__(self, inputs: Inputs) -> Distribution:
        return self._average.distribution(inputs)

    @torch.no_grad()
    def update(self, env_steps: int) -> None:
        """The first time, it becomes the policy, which may have been given an earlier run's weights."""
        _move_parameters(self._average, self._model, 1 - math.exp((self._updated_at.item() - env_steps) / self._steps))
        self._updated_at.fill_(env_steps)

    def state_dict(self) -> dict[str, Any]:
        return {"parameters": list(self._average.parameters()), "updated_at": self._updated_at}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, saved in zip(self._average.parameters(), state["parameters"], strict=True):
            parameter.copy_(saved)
        self._updated_at.copy_(state["updated_at"])


def _frozen_copy(network: N) -> N:
    shared = network.statistics() if isinstance(network, Model | TeamModel) else []
    return copy.deepcopy(network, {id(part): part for part in shared}).requires_grad_(False).eval()


def _move_parameters(own: nn.Module, online: nn.Module, share: Any) -> None:
    pairs = [pair for pair in zip(own.parameters(), online.parameters(), strict=True) if pair[0] is not pair[1]]
    if isinstance(share, Tensor):
        for parameter, end in pairs:
            parameter.lerp_(end, share)
    elif pairs:
        torch._foreach_lerp_([parameter for parameter, _ in pairs], [end for _, end in pairs], share)
