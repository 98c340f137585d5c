"""A slow average of a policy, for it to be pulled towards (Sokota et al., 2023, arXiv:2206.05825).

In a game, gradient steps circle around an equilibrium. The pull damps that, and since the magnet follows the policy, it
leaves no bias, as an entropy bonus would.
"""

import copy
import math

import torch
from torch import Tensor

from trouper.arrays import State, on_host
from trouper.networks import distributions
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.encoder import Inputs
from trouper.networks.memory import Unrolling


class Magnet:
    def __init__(self, model: ActorCritic, steps: int) -> None:
        """It closes 63% of its gap to the policy in `steps` env steps."""
        self._model, self._average, self._steps = model, copy.deepcopy(model).requires_grad_(False), steps
        self._followed_at: int | None = None

    @torch.no_grad()
    def follow(self, env_steps: int) -> None:
        """The first time, it becomes the policy, which may have been given an earlier run's weights."""
        rate = 1.0 if self._followed_at is None else 1 - math.exp((self._followed_at - env_steps) / self._steps)
        torch._foreach_lerp_(list[Tensor](self._average.parameters()), list[Tensor](self._model.parameters()), rate)
        self._followed_at = env_steps

    def outputs(self, inputs: Inputs, sequences: Unrolling | None) -> Tensor:
        return self._average.policy.forward(self._average.features(inputs, sequences)[0])

    def divergences(self, outputs: Tensor, own_outputs: Tensor, mask: Tensor | None) -> Tensor:
        """KL(the policy, the magnet) for each sample, exactly."""
        log_stds = self._model.log_std, self._average.log_std
        return distributions.divergences((outputs, own_outputs), mask, self._model.table, log_stds)

    def state(self) -> State:
        return {"parameters": on_host(list(self._average.parameters())), "followed_at": self._followed_at}

    def load(self, state: State) -> None:
        for parameter, array in zip(self._average.parameters(), state["parameters"], strict=True):
            parameter.copy_(torch.tensor(array))
        self._followed_at = state["followed_at"]
