"""Acting with the learner's own modules, for what NumPy can't do or does slowly."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trouper.arrays import Array, Tree, mapped, on_host
from trouper.devices.base import Device
from trouper.devices.opening import open_device
from trouper.devices.settings import DeviceSettings
from trouper.distributions import Distribution
from trouper.logits import ILLEGAL_LOGIT
from trouper.machine import torch_defaults
from trouper.networks.acting import ActingPolicy
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.heads import Head, make_head
from trouper.networks.model import Model
from trouper.networks.model_config import ModelConfig
from trouper.networks.own_modules import TRIAL_ROWS
from trouper.networks.policy_model import PolicyModel
from trouper.randomness import GlobalGenerators
from trouper.weights import Probe, Weights

_SEED_LIMIT = 2**24  # below which float32 holds every whole number


def new_model(config: ModelConfig) -> Model:
    return ActorCritic(config) if config.head.has_critic else PolicyModel(config)


def memory_width(config: ModelConfig) -> int:
    with GlobalGenerators(0, "acting").active():
        core = new_model(replace(config, kernels=False)).memory
    return core.width if core else 0


@torch.no_grad()
def probe_outputs(model: Model, device: Device, observations: Tree, memory: Array) -> Array:
    """Gives numbers that differ if two models have different policies at these observations."""
    tensors, state = mapped(torch.clone, device.upload((observations, memory)))
    inputs = model.normalize(tensors)
    outputs = model.policy(model.advance(inputs, state)[0])
    if model.head is not None:
        distribution = model.to_distribution(outputs, inputs.mask)
        actions = distribution.mode()
        # An option's number would jump where two are within rounding of each other, and its probability doesn't.
        more = distribution.log_prob(actions) if model.spaces.action.sizes else actions
        outputs = torch.cat([outputs, more.reshape(len(outputs), -1)], 1)
    found: Array = on_host(outputs)
    return found


class TorchPolicy(ActingPolicy):
    def __init__(self, config: ModelConfig, weights: Weights, device: DeviceSettings) -> None:
        self._device = open_device(device)
        with (
            torch_defaults(),
            GlobalGenerators(0, "acting").active(),
        ):  # so that the caller's generators stay as they are
            self.model = new_model(config).requires_grad_(False).to(self._device.place)
        self._lent: Mapping[str, Tensor] | None = None
        self._forward = self._advance
        super().__init__(config, weights, self.model.memory.width if self.model.memory else 0)

    def head(self, epsilon_power: float = 1.0) -> Head:
        own = None if self.model.head is None else _OwnHeadOnArrays(self.model, self._device, self._arrays)
        return make_head(self._config.head, self._arrays, epsilon_power, own)

    def load_from_device(self, weights: Weights, tensors: Mapping[str, Tensor]) -> None:
        self._lent = tensors
        self.load(weights)

    def use_graphs(self) -> None:
        self._forward = self._device.graphed(self._advance) if self.can_be_captured else self._advance

    @cached_property
    def can_be_captured(self) -> bool:
        """The built-in networks can. The user's are tried, and their head draws its samples in ways that can't."""
        config = self._config
        if not (config.network.own_modules and self._device.has_graphs):
            return True
        blank = {name: np.zeros_like(values) for name, values in config.spaces.allocate(TRIAL_ROWS).items()}
        arguments = self._copies(blank, self.blank_memory(TRIAL_ROWS))
        with torch.no_grad():
            self._advance(*arguments)  # which may fill a cache
            return not config.network.head and self._device.can_capture(lambda: self._advance(*arguments))

    def _take_arrays(self) -> None:
        tensors, self._lent = self._lent, None
        self.model.take(tensors or self._device.upload(self._arrays))

    def _probe_outputs(self, probe: Probe) -> Array:
        with self._device.computing(), self._device.keeping_generators():
            return probe_outputs(self.model, self._device, probe.observations, probe.memory)

    @torch.no_grad()
    def _outputs(self, observations: Tree, memory: Array) -> tuple[Array, Array]:
        visible = {leaf.name: observations[leaf.name] for leaf in self.model.spaces.visible}
        outputs: tuple[Array, Array] = self._device.download(self._forward(*self._copies(visible, memory)))
        return outputs

    def _advance(self, observations: dict[str, Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
        with self._device.computing():
            features, memory = self.model.advance(self.model.normalize(observations), memory)
            return self.model.policy(features), memory

    @torch.no_grad()
    def _predictions(self, observations: Tree, memory: Array) -> Array:
        model, (tensors, before) = self.model, self._copies(observations, memory)
        assert isinstance(model, ActorCritic)
        inputs = model.normalize(tensors)
        return model.predict_values(model.advance(inputs, before)[0], inputs).cpu().numpy()

    def _copies(self, observations: Tree, memory: Array) -> tuple[dict[str, Tensor], Tensor]:
        copies: tuple[dict[str, Tensor], Tensor] = mapped(torch.clone, self._device.upload((observations, memory)))
        return copies


class _OwnHeadOnArrays(Head):
    """The user's action head. Its scores are a column for each option, which the mask marks, and then its features."""

    def __init__(self, model: Model, device: Device, arrays: Tree) -> None:
        super().__init__(model.config.head, arrays)
        self._model, self._device, self._options = model, device, sum(model.spaces.action.sizes)
        self._has_mask = any(leaf.kind == "mask" for leaf in model.spaces.leaves)

    def scores(self, outputs: Array) -> Array:
        return np.concatenate([np.zeros((len(outputs), self._options), np.float32), outputs], 1)

    def best(self, scores: Array) -> Array:
        return self._distribution(scores).mode().cpu().numpy()

    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        """Gives seeds, of which each step uses its first."""
        return generator.integers(_SEED_LIMIT, size=(*batch, 2)).astype(np.float32)

    def sample(self, scores: Array, noise: Array) -> Array:
        with self._device.seeded(int(noise[0, 0]) * _SEED_LIMIT + int(noise[0, 1])):
            return self._distribution(scores).sample().cpu().numpy()

    def log_probs(self, scores: Array, actions: Array) -> Array:
        if self._settings.from_replay:
            return super().log_probs(scores, actions)
        flat = actions.reshape(-1, *actions.shape[scores.ndim - 1 :])
        return self._distribution(scores).log_prob(self._device.restore(flat)).cpu().numpy().reshape(scores.shape[:-1])

    def probabilities(self, scores: Array) -> Array:
        if not self._model.is_discrete:
            return super().probabilities(scores)
        distribution, rows = self._distribution(scores), scores.size // scores.shape[-1]
        each = [
            distribution.log_prob(torch.full((rows,), option).to(self._device.place)) for option in range(self._size)
        ]
        return torch.stack(each, 1).double().exp().cpu().numpy().reshape(*scores.shape[:-1], -1)

    def _distribution(self, scores: Array) -> Distribution:
        flat = self._device.restore(scores.reshape(-1, scores.shape[-1]))
        is_masked = self._has_mask or (scores[..., : self._options] <= ILLEGAL_LOGIT).any()
        mask = flat[:, : self._options] > ILLEGAL_LOGIT if is_masked else None
        return self._model.to_distribution(flat[:, self._options :].contiguous(), mask)
