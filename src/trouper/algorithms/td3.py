"""TD3 (Fujimoto et al., 2018, arXiv:1802.09477). With one critic, no delay and no target noise, it is DDPG."""

from functools import partial

import torch
from torch import Tensor

from trouper.algorithms.base import Lesson
from trouper.algorithms.critics import Critics, Target, backpropagate
from trouper.algorithms.lanes import Lanes
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.off_policy import Td3Settings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.networks.model import ActingModel
from trouper.networks.tower import Tower


class Td3:
    def __init__(self, model: ActingModel, settings: Td3Settings, device: Device, team: Team) -> None:
        self._policy, self._settings = Tower(model.encoder, model.policy), settings
        self._target_policy = Target(self._policy, settings)
        self._critics = Critics(model, settings, device, team)
        self.noise_shape, self.intervals = (1, model.head.actions), (settings.policy_delay, settings.target_interval)
        self._optimiser = FlatAdam(self._policy, settings.max_grad_norm, team, epsilon=1e-8)
        self._lanes = Lanes(device, team, thread_safe=not model.blueprint.network.own_encoder)

    @torch.no_grad()
    def update(self, batch: Minibatch, noise: Tensor, lr: Tensor, update: int) -> Lesson:
        critics = self._critics
        beside = partial(self._lanes.start, multiplications=len(batch.rewards) * critics.size)
        next_values = beside(partial(self._next_values, batch, noise[:, 0]))
        stepped = None if update % self._settings.policy_delay else beside(partial(self._step_policy, batch, lr))
        errors, metrics = critics.differentiate(batch, critics.run(batch), next_values.result())
        metrics |= stepped.result() if stepped else {}  # first, because it reads the critics
        self._target_policy.follow(update)
        return errors, metrics | critics.step(lr, update)

    @torch.no_grad()
    def _next_values(self, batch: Minibatch, noise: Tensor) -> Tensor:
        reach = self._settings.target_noise_clip
        smoothing = (noise * self._settings.target_noise).clamp_(-reach, reach)
        actions = self._target_policy.network.forward(batch.next_inputs).tanh().add_(smoothing).clamp_(-1, 1)
        return self._critics.target.network.forward(batch.next_inputs, actions).amin((0, 2))

    @torch.no_grad()
    def _step_policy(self, batch: Minibatch, lr: Tensor) -> dict[str, Tensor]:
        """The loss is minus the first critic's mean value of the policy's actions."""
        trace = self._policy.run(batch.inputs, learning=True)
        actions = trace.outputs.tanh()
        judged = self._critics.online.run(batch.inputs, actions, member=0)
        of_actions = judged.of_actions(torch.full_like(judged.outputs, -1 / len(actions)))
        backpropagate(self._policy, trace, of_actions * (1 - actions * actions), self._optimiser)
        return {"policy_loss": -judged.outputs.mean(), "policy_grad_norm": self._optimiser.step(lr)}

    def state(self) -> State:
        return {
            "critics": self._critics.state(),
            "target_policy": self._target_policy.state(),
            "optimiser": self._optimiser.state(),
        }

    def load(self, state: State) -> None:
        self._critics.load(state["critics"])
        self._target_policy.load(state["target_policy"])
        self._optimiser.load(state["optimiser"])
