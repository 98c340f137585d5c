"""Distributions over a batch of N actions. docs/parts.md describes them."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from trouper.logits import ILLEGAL_LOGIT, LOG_STD_RANGE, PADDING_LOGIT

__all__ = [
    "ActionValues",
    "Categorical",
    "Deterministic",
    "Distribution",
    "Gaussian",
    "Mixed",
    "SquashedGaussian",
    "TorchDistribution",
]

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def sampling_noise(
    options: int, dimensions: int, *batch: int, device: torch.device, generator: torch.Generator | None = None
) -> Tensor:
    """Draws what `sample` takes: a Gumbel number for each option, and then a normal one for each Box dimension."""
    uniforms = torch.rand(*batch, options, generator=generator, device=device).clamp_(min=2**-25)  # never 0 or 1
    normals = torch.randn(*batch, dimensions, generator=generator, device=device)
    return torch.cat([uniforms.log_().neg_().log_().neg_(), normals], -1)


class Distribution(ABC):
    """A policy's distribution. Actions are [N] indices for a Discrete space, and otherwise [N, columns] of floats."""

    @abstractmethod
    def mode(self) -> Tensor:
        """Gives the actions that evaluation and export take."""

    @abstractmethod
    def sample(self, noise: Tensor | None = None) -> Tensor:
        """Draws actions, from `sampling_noise` or else from torch's global generator."""

    def log_prob(self, actions: Tensor) -> Tensor:
        """Gives the log-probability or log-density of each action, as [N]."""
        raise self._lacks("log_prob")

    def entropy(self) -> Tensor:
        raise self._lacks("entropy")

    def kl(self, other: Self) -> Tensor:
        """Gives KL(this, other) exactly, as [N]."""
        raise self._lacks("kl")

    def rsample(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Draws Box actions that have gradients, and gives their log-densities too."""
        raise self._lacks("rsample")

    def _lacks(self, method: str) -> Exception:
        return NotImplementedError(f"a {type(self).__name__} distribution has no {method}")


class Categorical(Distribution):
    """One choice among options, from logits [N, options]. An option whose `mask` is false is never chosen."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        self.logits, self.mask = _masked(logits, mask), mask

    @cached_property
    def log_probs(self) -> Tensor:
        """The log-probability of every option, as [N, options]."""
        # With the many samples adjacent in memory, and not the few options, a CPU works on whole vectors.
        return self.logits.t().contiguous().log_softmax(0).t()

    @cached_property
    def probs(self) -> Tensor:
        return self.log_probs.exp()

    def mode(self) -> Tensor:
        return self.logits.argmax(1)

    def sample(self, noise: Tensor | None = None) -> Tensor:
        if noise is None:
            noise = sampling_noise(self.logits.shape[1], 0, len(self.logits), device=self.logits.device)
        return (self.logits + noise).max(1).indices  # `argmax` is slower on a CPU.

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_probs.t().gather(0, actions[None]).squeeze(0)

    def entropy(self) -> Tensor:
        return -(self.probs * self.log_probs).sum(1)

    def kl(self, other: Self) -> Tensor:
        return (self.probs * (self.log_probs - other.log_probs)).sum(1)

    def kl_from_uniform(self) -> Tensor:
        """Gives KL(uniform over the legal options, this)."""
        return Categorical(torch.zeros_like(self.logits), self.mask).kl(self)


class Gaussian(Distribution):
    """Independent normal dimensions, from means [N, size] and log-deviations [size] or [N, size]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def mode(self) -> Tensor:
        return self.mean

    def sample(self, noise: Tensor | None = None) -> Tensor:
        return self._shifted(torch.randn_like(self.mean) if noise is None else noise).detach()

    def rsample(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        noise = torch.randn_like(self.mean) if noise is None else noise
        return self._shifted(noise), self._log_density(noise)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._log_density((actions - self.mean) * (-self.log_std).exp())

    def entropy(self) -> Tensor:
        return (self.log_std + (_HALF_LOG_2PI + 0.5)).sum(-1).expand(len(self.mean))

    def kl(self, other: Self) -> Tensor:
        gaps, widening = (self.mean - other.mean) * (-other.log_std).exp(), self.log_std - other.log_std
        return (0.5 * (gaps.square() + (2 * widening).exp() - 1) - widening).sum(1)

    def _shifted(self, noise: Tensor) -> Tensor:
        return self.mean + noise * self.log_std.exp()

    def _log_density(self, standardised: Tensor) -> Tensor:
        return -0.5 * standardised.square().sum(1) - (self.log_std + _HALF_LOG_2PI).sum(-1)


class SquashedGaussian(Distribution):
    """The tanh of a Gaussian, which keeps actions between -1 and 1. Both arguments are [N, size]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.gaussian = Gaussian(mean, log_std.clamp(*LOG_STD_RANGE))

    def mode(self) -> Tensor:
        return self.gaussian.mean.tanh()

    def sample(self, noise: Tensor | None = None) -> Tensor:
        return self.gaussian.sample(noise).tanh()

    def rsample(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        unsquashed, log_densities = self.gaussian.rsample(noise)
        return unsquashed.tanh(), log_densities - _log_slopes(unsquashed)

    def log_prob(self, actions: Tensor) -> Tensor:
        unsquashed = actions.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self.gaussian.log_prob(unsquashed) - _log_slopes(unsquashed)

    def kl(self, other: Self) -> Tensor:
        return self.gaussian.kl(other.gaussian)


class Mixed(Distribution):
    """Independent choices, and then any Gaussian dimensions, for MultiDiscrete, MultiBinary, Dict and Tuple spaces.

    Args:
        logits: [N, options], with every choice's options end to end, as in the `mask`.
        table: [choices, most options], the place of each option among those. Padding points just past them.
    """

    def __init__(self, logits: Tensor, mask: Tensor | None, table: Tensor, gaussian: Gaussian | None = None) -> None:
        self.logits, self.mask, self.gaussian, self._table = _masked(logits, mask), mask, gaussian, table

    @cached_property
    def log_probs(self) -> Tensor:
        """The log-probability of every option, as [N, choices, most options]."""
        return self._by_choice(self.logits).log_softmax(2)

    def mode(self) -> Tensor:
        return self._actions(self.logits, self.gaussian.mode() if self.gaussian else None)

    def sample(self, noise: Tensor | None = None) -> Tensor:
        options, dimensions = self.logits.shape[1], self.gaussian.mean.shape[1] if self.gaussian else 0
        if noise is None:
            noise = sampling_noise(options, dimensions, len(self.logits), device=self.logits.device)
        continuous = self.gaussian.sample(noise[:, options:]) if self.gaussian else None
        return self._actions(self.logits + noise[:, :options], continuous)

    def log_prob(self, actions: Tensor) -> Tensor:
        choices = len(self._table)
        chosen = self.log_probs.gather(2, actions[:, :choices, None].long()).sum((1, 2))
        return chosen + self.gaussian.log_prob(actions[:, choices:]) if self.gaussian else chosen

    def entropy(self) -> Tensor:
        entropies = -(self.log_probs.exp() * self.log_probs).sum((1, 2))
        return entropies + self.gaussian.entropy() if self.gaussian else entropies

    def kl(self, other: Self) -> Tensor:
        divergences = (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum((1, 2))
        return divergences + self.gaussian.kl(other.gaussian) if self.gaussian and other.gaussian else divergences

    def choices(self) -> "Mixed":
        """Gives the distribution without its Gaussian dimensions."""
        return Mixed(self.logits, self.mask, self._table)

    def kl_from_uniform(self) -> Tensor:
        """Gives KL(uniform over the legal options, this), for the choices alone."""
        return Mixed(torch.zeros_like(self.logits), self.mask, self._table).kl(self)

    def _by_choice(self, logits: Tensor) -> Tensor:
        padded = nn.functional.pad(logits, (0, 1), value=PADDING_LOGIT)
        return padded.index_select(1, self._table.flatten()).reshape(logits.shape[0], *self._table.shape)

    def _actions(self, logits: Tensor, continuous: Tensor | None) -> Tensor:
        choices = self._by_choice(logits).argmax(2).float()
        return choices if continuous is None else torch.cat([choices, continuous], 1)


class Deterministic(Distribution):
    """Box actions [N, size] between -1 and 1. A sample adds normal noise of this `deviation`, to explore."""

    def __init__(self, actions: Tensor, deviation: Tensor | float = 0.0) -> None:
        self._actions, self._deviation = actions, deviation

    def mode(self) -> Tensor:
        return self._actions

    def sample(self, noise: Tensor | None = None) -> Tensor:
        noise = torch.randn_like(self._actions) if noise is None else noise
        return (self._actions.detach() + self._deviation * noise).clamp(-1, 1)


class ActionValues(Distribution):
    """The greedy policy of a Q-network.

    Args:
        outputs: [N, actions, atoms], the logits of each action's return, its quantiles, or its value as the only atom.
        support: The return of each atom, where they are logits.
    """

    def __init__(self, outputs: Tensor, support: Tensor, mask: Tensor | None = None) -> None:
        self.outputs, self.support, self.mask = outputs, support, mask

    @cached_property
    def values(self) -> Tensor:
        """The expected return of every action, legal or not, as [N, actions]."""
        if len(self.support):
            return (self.outputs.softmax(2) * self.support).sum(2)
        return self.outputs.squeeze(2) if self.outputs.shape[2] == 1 else self.outputs.mean(2)

    def value(self, actions: Tensor) -> Tensor:
        return self.values.gather(1, actions[:, None]).squeeze(1)

    def return_logits(self, actions: Tensor) -> Tensor:
        """Gives the logits of each action's return, as [N, atoms]."""
        return self.outputs.gather(1, actions[:, None, None].expand(-1, 1, self.outputs.shape[2])).squeeze(1)

    def quantiles(self, actions: Tensor) -> Tensor:
        """Gives the quantiles of each action's return, as [N, quantiles], where the outputs are those."""
        return self.return_logits(actions)

    def softmax(self, temperature: float = 1.0) -> Categorical:
        """Gives the policy whose logits are the values over a temperature."""
        return Categorical(self.values / temperature, self.mask)

    def mode(self) -> Tensor:
        return _masked(self.values, self.mask).argmax(1)

    def sample(self, noise: Tensor | None = None) -> Tensor:
        return self.mode()


class TorchDistribution(Distribution):
    """One of `torch.distributions`, summed over any independent dimensions. It ignores the `noise` that it is given."""

    def __init__(self, inner: torch.distributions.Distribution) -> None:
        self.inner = inner

    def mode(self) -> Tensor:
        """A transformed distribution has none of its own, so it gives its base's, transformed."""
        if type(self.inner).mode is not torch.distributions.Distribution.mode or not hasattr(self.inner, "transforms"):
            return self.inner.mode
        mode: Tensor = self.inner.base_dist.mode  # type: ignore[attr-defined]
        for transform in self.inner.transforms:
            mode = transform(mode)
        return mode

    def sample(self, noise: Tensor | None = None) -> Tensor:
        return self.inner.sample()

    def rsample(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        actions = self.inner.rsample()
        return actions, self.log_prob(actions)

    def log_prob(self, actions: Tensor) -> Tensor:
        return _by_sample(self.inner.log_prob(actions))

    def entropy(self) -> Tensor:
        return _by_sample(self.inner.entropy())

    def kl(self, other: Self) -> Tensor:
        return _by_sample(torch.distributions.kl_divergence(self.inner, other.inner))


def _by_sample(values: Any) -> Tensor:
    total: Tensor = values.reshape(len(values), -1).sum(1)
    return total


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else scores.masked_fill(~mask, ILLEGAL_LOGIT)


def _log_slopes(x: Tensor) -> Tensor:
    """Sums log(1 - tanh(x)^2) over the dimensions, in a form that stays exact where tanh rounds to 1."""
    return 2 * (math.log(2) - x - nn.functional.softplus(-2 * x)).sum(1)
