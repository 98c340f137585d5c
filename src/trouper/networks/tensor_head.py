"""The sampling of `networks/heads.py` in torch, for rollouts that stay on their device."""

import torch
from torch import Tensor

from trouper.networks import distributions
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.model import ActingModel, Model
from trouper.networks.settings import LOG_STD_RANGE


class OnPolicyHead:
    """Choices by the Gumbel trick, and then Gaussian dimensions."""

    def __init__(self, model: ActorCritic) -> None:
        self._model, self._kind = model, model.blueprint.head.kind
        self._options, self._size = sum(model.spaces.action.sizes), model.spaces.action.size

    def noise(self, generator: torch.Generator, place: torch.device, *batch: int) -> Tensor:
        """All the randomness of `sample`, so that a whole fragment's can be drawn at once."""
        normals = torch.randn(*batch, self._size - self._options, generator=generator, device=place)
        return torch.cat([_gumbels(generator, place, *batch, self._options), normals], -1)

    def sample(self, scores: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        options, log_std = self._options, self._model.log_std
        if self._kind == "categorical":
            return distributions.masked(scores + noise, mask).max(1).indices  # `argmax` is slower on a CPU
        columns = [] if log_std is None else [scores[:, options:].addcmul(noise[:, options:], log_std.exp())]
        if options:
            logits = distributions.by_choice(scores[:, :options] + noise[:, :options], mask, self._model.table)
            columns.insert(0, logits.argmax(2).float())
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    def log_probs(self, scores: Tensor, mask: Tensor | None, actions: Tensor) -> Tensor:
        return self._model.score(scores, mask, actions)[0]


class OffPolicyHead:
    """With probability epsilon, it takes any legal action in place of the policy's."""

    def __init__(self, model: ActingModel, epsilon_power: float) -> None:
        self._model, self._power, self._kind, self._size = model, epsilon_power, model.head.kind, model.head.actions
        self._discrete = self._kind in ("categorical", "greedy")

    def noise(self, generator: torch.Generator, place: torch.device, *batch: int) -> Tensor:
        uniforms = torch.rand(*batch, 1 + self._size, generator=generator, device=place)
        if self._discrete:
            return torch.cat([uniforms, _gumbels(generator, place, *batch, self._size)], -1)
        return torch.cat([uniforms, torch.randn(*batch, self._size, generator=generator, device=place)], -1)

    def sample(self, scores: Tensor, mask: Tensor | None, noise: Tensor) -> Tensor:
        chances, uniforms, own = noise.split([1, self._size, self._size], 1)
        at_random = chances < self._model.epsilon**self._power
        if self._discrete:
            chosen = scores + own if self._kind == "categorical" else scores
            return distributions.masked(torch.where(at_random, uniforms, chosen), mask).max(1).indices
        if self._kind == "squashed":
            means, log_stds = scores.chunk(2, 1)
            chosen = means.addcmul(log_stds.clamp(*LOG_STD_RANGE).exp(), own).tanh()
        else:
            chosen = (scores.tanh() + self._model.action_noise * own).clamp(-1, 1)
        return torch.where(at_random, 2 * uniforms - 1, chosen)

    def log_probs(self, scores: Tensor, mask: Tensor | None, actions: Tensor) -> Tensor:
        return scores.new_zeros(len(scores))


def tensor_head(model: Model, epsilon_power: float) -> OnPolicyHead | OffPolicyHead:
    if isinstance(model, ActorCritic):
        return OnPolicyHead(model)
    assert isinstance(model, ActingModel)
    return OffPolicyHead(model, epsilon_power)


def _gumbels(generator: torch.Generator, place: torch.device, *shape: int) -> Tensor:
    uniforms = torch.rand(*shape, generator=generator, device=place).clamp_(min=2**-25)  # never 0, and never 1
    return uniforms.log_().neg_().log_().neg_()
