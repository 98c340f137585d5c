"""Random network distillation (Burda et al., 2019, arXiv:1810.12894): a bonus for observations unlike those so far."""

import torch
from torch import Tensor, nn

from trouper.algorithms.configs.exploration import RndSettings
from trouper.arrays import State, on_host
from trouper.batches.metrics import Metrics
from trouper.devices.base import Device
from trouper.devices.context import mean_over_learners, scheduled
from trouper.networks.encoder import Encoder, Inputs
from trouper.networks.mlp import Mlp
from trouper.networks.model import Model
from trouper.optim import Adam

_OUTPUTS, _BATCH_SIZE = 64, 512
_MOST_DEVIATIONS = 5


class Rnd:
    """A predictor learns to copy a fixed random network on the observations that it is shown, and errs on others.

    Bonuses are standardised among the steps that are given together. With a mean of 0 they make an episode's end
    neither better nor worse, so the algorithm's own critic can learn them.
    """

    def __init__(self, model: Model, settings: RndSettings, gamma: float) -> None:
        self._settings, self._scale = settings, max(1 - gamma, 1e-3)
        self._networks = nn.ModuleList(_new_network(model, settings) for _ in range(2)).to(model.device)
        self._networks[0].requires_grad_(False)
        self._optimizer = Adam(self._networks, settings.lr)

    @torch.no_grad()
    def bonuses(self, inputs: Inputs, valid: Tensor) -> Tensor:
        """Gives the bonus [N] for reaching each observation, or 0 if it is not `valid`, as after a termination."""
        novelty = self._errors(inputs).sqrt()
        weights = valid / mean_over_learners(valid.sum().float()).clamp(min=1e-3)
        centred = novelty - mean_over_learners((weights * novelty).sum())
        # The floor keeps rounding errors from counting, where all the observations are alike.
        deviation = mean_over_learners((weights * centred.square()).sum()).sqrt().clamp(min=1e-5)
        standardised = (centred / deviation).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        return scheduled(self._settings.weight) * self._scale * standardised * valid

    def learn(self, inputs: Inputs, valid: Tensor) -> Metrics:
        """Takes a round's gradient steps."""
        for _ in range(self._settings.updates):
            rows = torch.randint(len(valid), (_BATCH_SIZE,), device=valid.device)
            loss = (self._errors(inputs.rows(rows)) * valid[rows]).mean()
            self._optimizer.step(loss)
        return {"rnd_loss": loss.detach()}

    def state(self) -> State:
        return dict(on_host({"networks": dict(self._networks.state_dict()), "adam": self._optimizer.state_dict()}))

    def load(self, state: State, device: Device) -> None:
        self._networks.load_state_dict(device.restore(state["networks"]))
        self._optimizer.load_state_dict(device.restore(state["adam"]))

    def _errors(self, inputs: Inputs) -> Tensor:
        target, predictor = self._networks
        errors: Tensor = (predictor(inputs) - target(inputs)).square().mean(1)
        return errors


def _new_network(model: Model, settings: RndSettings) -> nn.Module:
    encoder = Encoder(model.spaces.inputs, model.config)
    return nn.Sequential(encoder, Mlp((encoder.width, *settings.hidden, _OUTPUTS), last_gain=1.0))
