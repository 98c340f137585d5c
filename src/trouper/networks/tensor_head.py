"""Sampling actions in torch, for rollouts that stay on their device."""

import torch
from torch import Tensor

from trouper.arrays import Array
from trouper.devices.base import Device
from trouper.distributions import Categorical, sampling_noise
from trouper.networks.heads import nearly_uniform
from trouper.networks.model import Model
from trouper.networks.policy_model import PolicyModel

_SEED_LIMIT = 2**24  # below which float32 holds every whole number


class TensorHead:
    """Samples from a model's distribution. With probability epsilon, an off-policy model takes any legal action."""

    def __init__(self, model: Model, device: Device, epsilon_power: float) -> None:
        self._model, self._device, self._power = model, device, epsilon_power
        self._options, self._size = sum(model.spaces.action.sizes), model.action_size
        is_mixed = model.config.head.kind == "mixed"  # which starts out random enough
        self._epsilon = model.epsilon if isinstance(model, PolicyModel) and not is_mixed else None

    def noise(self, generator: torch.Generator, *batch: int) -> Tensor:
        """Draws all the randomness of `sample`, so that a whole fragment's can be drawn at once."""
        place = self._device.place
        noise = sampling_noise(self._options, self._size - self._options, *batch, device=place, generator=generator)
        if self._epsilon is None and self._model.head is None:
            return noise
        return torch.cat([noise, torch.rand(*batch, 2 + self._size, generator=generator, device=place)], -1)

    def put_normals(self, noise: Tensor, normals: Array) -> None:
        """Makes the `noise` of the Box dimensions follow from these standard normal numbers [..., dimensions]."""
        noise[..., self._options : self._size] = self._device.upload(normals)
        if self._epsilon is not None:
            noise[..., -self._size :] = self._device.upload(nearly_uniform(normals))

    def sample(self, outputs: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        distribution, size = self._model.to_distribution(outputs, mask), self._size
        if self._model.head is None:
            actions = distribution.sample(noise[:, :size])
        else:  # The user's head draws from the global generator, whose own stream is the env's.
            with self._device.seeded(int(noise[0, size] * _SEED_LIMIT)):
                actions = distribution.sample()
        if self._epsilon is None:
            return actions
        at_random, uniforms = noise[:, size + 1] < self._epsilon**self._power, noise[:, size + 2 :]
        if self._options:
            return torch.where(at_random, Categorical(uniforms, mask).mode(), actions)
        return torch.where(at_random[:, None], 2 * uniforms - 1, actions)

    def log_probs(self, outputs: Tensor, mask: Tensor | None, actions: Tensor) -> Tensor:
        """Gives zeros for an off-policy model, whose algorithm has no use for them."""
        if isinstance(self._model, PolicyModel):
            return outputs.new_zeros(len(outputs))
        return self._model.to_distribution(outputs, mask).log_prob(actions)
