"""Soft actor-critic (Haarnoja et al., 2018, arXiv:1812.05905), and its Discrete form (arXiv:1910.07207)."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from trouper.algorithms.base import Lesson
from trouper.algorithms.critics import Critics, backpropagate
from trouper.algorithms.lanes import Lanes
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.off_policy import SacSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.maths.fusion import ALL, SUM, fused
from trouper.networks import distributions
from trouper.networks.distributions import SquashedGaussian
from trouper.networks.model import ActingModel
from trouper.networks.tower import Tower, Trace


@fused((1, 0, ALL), (0,))
def _soft_values(values: Tensor, log_probs: Tensor, temperature: Tensor) -> tuple[Tensor]:
    """From the critics' values [critics, N, 1] of sampled actions."""
    return (values.amin(0)[:, 0] - temperature * log_probs,)


@fused((1, 0, ALL, ALL), (1, SUM, SUM))
def _policy_loss(values: Tensor, log_probs: Tensor, temperature: Tensor, share: float) -> tuple[Tensor, Tensor, Tensor]:
    """Its gradient in the critics' values [critics, N, 1] of sampled actions, the loss itself, and the entropy."""
    chosen = values.eq(lowest := values.amin(0))
    return chosen / chosen.sum(0) * -share, (temperature * log_probs - lowest[:, 0]) * share, log_probs * -share


class Sac:
    def __init__(self, model: ActingModel, settings: SacSettings, device: Device, team: Team) -> None:
        self._policy, self._settings = Tower(model.encoder, model.policy), settings
        self._actions, self._discrete = model.head.actions, model.head.kind == "categorical"
        self._critics = Critics(model, settings, device, team)
        self.noise_shape, self.intervals = (2, 0 if self._discrete else self._actions), (settings.target_interval,)
        self._tuned = settings.temperature == "auto"
        self._log_temperature = nn.Parameter(
            device.scalar(0.0 if self._tuned else math.log(float(settings.temperature)))
        )
        learned = nn.ParameterList([*self._policy.parameters(), *[self._log_temperature] * self._tuned])
        self._optimiser = FlatAdam(learned, settings.max_grad_norm, team, epsilon=1e-8)
        self._lanes = Lanes(device, team, thread_safe=not model.blueprint.network.own_encoder)

    @torch.no_grad()
    def update(self, batch: Minibatch, noise: Tensor, lr: Tensor, update: int) -> Lesson:
        """Both gradients are taken at the same parameters, so the policy's work can go on beside the critics'."""
        temperature, critics = self._log_temperature.exp(), self._critics
        beside = partial(self._lanes.start, multiplications=len(batch.rewards) * critics.size)
        following = beside(partial(self._follow, batch))
        judged = beside(partial(self._judge_policy, batch, noise[:, 1], temperature))
        stepped = beside(lambda: self._step_policy(batch, *judged.result(), lr))

        trace = critics.run(batch)
        next_values = self._next_values(batch, following.result(), noise[:, 0], temperature)
        errors, metrics = critics.differentiate(batch, trace, next_values)
        judged.result()  # which reads the critics
        return errors, metrics | critics.step(lr, update) | stepped.result() | {"temperature": temperature}

    @torch.no_grad()
    def _follow(self, batch: Minibatch) -> Tensor:
        return self._policy.forward(batch.next_inputs)

    def _next_values(self, batch: Minibatch, outputs: Tensor, noise: Tensor, temperature: Tensor) -> Tensor:
        """From the policy's `outputs` at the next observations."""
        target = self._critics.target.network
        if self._discrete:
            log_probs = distributions.masked(outputs, batch.next_mask).log_softmax(1)
            return ((target.forward(batch.next_inputs).amin(0) - temperature * log_probs) * log_probs.exp()).sum(1)
        sample = SquashedGaussian(outputs, noise)
        return _soft_values(target.forward(batch.next_inputs, sample.actions), sample.log_probs, temperature)[0]

    @torch.no_grad()
    def _judge_policy(
        self, batch: Minibatch, noise: Tensor, temperature: Tensor
    ) -> tuple[Trace, Tensor, Tensor, Tensor]:
        """The loss is the mean of temperature * log-probability - the lowest critic's value, over the policy's actions.

        That mean is exact for Discrete actions, and estimated from one sample for Box. It gives the policy's trace, the
        gradient of its outputs, the loss, and the entropy.
        """
        trace, critics, share = self._policy.run(batch.inputs, learning=True), self._critics.online, 1 / len(noise)
        if self._discrete:
            log_probs = distributions.masked(trace.outputs, batch.mask).log_softmax(1)
            probabilities, costs = log_probs.exp(), temperature * log_probs - critics.forward(batch.inputs).amin(0)
            losses = (probabilities * costs).sum(1, keepdim=True)
            loss, entropy = losses.mean(), (probabilities * log_probs).sum() * -share
            gradient = probabilities * (costs - losses) * share
        else:
            sample = SquashedGaussian(trace.outputs, noise)
            judged = critics.run(batch.inputs, sample.actions)
            of_values, loss, entropy = _policy_loss(judged.outputs, sample.log_probs, temperature, share)
            gradient = sample.backward(judged.of_actions(of_values), temperature * share)
        return trace, gradient, loss, entropy

    @torch.no_grad()
    def _step_policy(
        self, batch: Minibatch, trace: Trace, gradient: Tensor, loss: Tensor, entropy: Tensor, lr: Tensor
    ) -> dict[str, Tensor]:
        backpropagate(self._policy, trace, gradient, self._optimiser)
        if self._tuned:  # The temperature's loss is its logarithm times this.
            self._optimiser.gradients([self._log_temperature])[0].copy_(entropy - self._wanted_entropy(batch.mask))
        return {"policy_loss": loss, "entropy": entropy, "policy_grad_norm": self._optimiser.step(lr)}

    def _wanted_entropy(self, mask: Tensor | None) -> Tensor | float:
        """Less where fewer actions are legal. A target that is out of reach would raise the temperature for ever."""
        wanted = float(self._settings.target_entropy)
        if mask is None or self._actions == 1:
            return wanted
        return mask.sum(1).log().mean() * (wanted / math.log(self._actions))

    def state(self) -> State:
        return {
            "critics": self._critics.state(),
            "optimiser": self._optimiser.state(),
            "log_temperature": self._log_temperature.item(),
        }

    def load(self, state: State) -> None:
        self._critics.load(state["critics"])
        self._optimiser.load(state["optimiser"])
        if self._tuned:
            self._log_temperature.detach().fill_(state["log_temperature"])
