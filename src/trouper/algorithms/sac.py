"""Soft actor-critic (Haarnoja et al., 2018, arXiv:1812.05905), and its Discrete form (arXiv:1910.07207)."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from trouper.algorithms.base import Lesson, Round
from trouper.algorithms.critics import Critics
from trouper.algorithms.lanes import Lanes
from trouper.algorithms.minibatch import Minibatch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.off_policy import SacSettings
from trouper.arrays import State
from trouper.networks import distributions
from trouper.networks.encoder import Inputs
from trouper.networks.model import ActingModel
from trouper.networks.tower import Tower


class Sac:
    def __init__(self, model: ActingModel, settings: SacSettings) -> None:
        self._policy, self._settings = Tower(model.encoder, model.policy), settings
        self._actions, self._discrete = model.head.actions, model.head.kind == "categorical"
        self._critics = Critics(model, settings)
        self._tuned = settings.temperature == "auto"
        self._log_temperature = nn.Parameter(
            torch.tensor(0.0 if self._tuned else math.log(float(settings.temperature)))
        )
        learned = nn.ParameterList([*self._policy.parameters(), *[self._log_temperature] * self._tuned])
        self._optimiser = FlatAdam(learned, settings.max_grad_norm, epsilon=1e-8)
        self._lanes = Lanes()

    def update(self, batch: Minibatch, now: Round, update: int) -> Lesson:
        """Both gradients are taken at the same parameters, so that two CPUs can take one each."""
        lr, temperature = now.value(self._settings.lr), self._log_temperature.detach().exp()
        noise, next_noise = now.normal(2, len(batch.rewards), 0 if self._discrete else self._actions)
        lesson, of_policy = self._lanes.both(
            partial(self._differentiate_critics, batch, next_noise, temperature),
            partial(self._differentiate_policy, batch, noise, temperature),
            len(batch.rewards) * self._critics.size,
        )
        errors, metrics = lesson
        metrics |= of_policy | {"policy_grad_norm": self._optimiser.step(lr), "temperature": temperature}
        return errors, metrics | self._critics.step(lr, update)

    def _soft_values(
        self, critics: Tower, inputs: Inputs, mask: Tensor | None, noise: Tensor, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The policy's worth by the most cautious critic, entropy bonus included, and that entropy: two of [N].

        They are exact for Discrete actions, and estimated from one sample for Box.
        """
        outputs = self._policy(inputs)
        if self._discrete:
            log_probs = distributions.masked(outputs, mask).log_softmax(1)
            probabilities = log_probs.exp()
            values, entropies = (
                (probabilities * critics.frozen(inputs).amin(0)).sum(1),
                -(probabilities * log_probs).sum(1),
            )
        else:
            actions, log_probs = distributions.squashed_gaussian(outputs, noise)
            values, entropies = critics.frozen(inputs, actions)[..., 0].amin(0), -log_probs
        return values + temperature * entropies, entropies

    def _differentiate_critics(self, batch: Minibatch, noise: Tensor, temperature: Tensor) -> Lesson:
        with torch.no_grad():
            target = self._critics.target.network
            next_values, _ = self._soft_values(target, batch.next_inputs, batch.next_mask, noise, temperature)
        return self._critics.differentiate(batch, next_values)

    def _differentiate_policy(self, batch: Minibatch, noise: Tensor, temperature: Tensor) -> dict[str, Tensor]:
        values, entropies = self._soft_values(self._critics.online, batch.inputs, batch.mask, noise, temperature)
        loss, entropy = -values.mean(), entropies.detach().mean()
        tuning = self._log_temperature * (entropy - self._wanted_entropy(batch.mask)) if self._tuned else 0
        self._optimiser.differentiate(loss + tuning)
        return {"policy_loss": loss.detach(), "entropy": entropy}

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
            self._log_temperature.data.fill_(state["log_temperature"])
