"""Turning a policy network's outputs [..., width] into actions, in NumPy, as `distributions.py` does in torch."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from trouper.actions import option_table
from trouper.arrays import Array, Tree
from trouper.logits import ILLEGAL_LOGIT, LOG_STD_RANGE, PADDING_LOGIT
from trouper.networks.settings import HeadSettings


class Head(ABC):
    def __init__(self, settings: HeadSettings, arrays: Tree) -> None:
        self._settings, self._size, self._arrays = settings, settings.actions, arrays

    def scores(self, outputs: Array) -> Array:
        """What the other methods take. For Discrete actions there is one for each, to be masked."""
        return outputs

    @abstractmethod
    def best(self, scores: Array) -> Array: ...

    @abstractmethod
    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        """All the randomness of `sample`, so that a whole fragment's can be drawn at once."""

    @abstractmethod
    def sample(self, scores: Array, noise: Array) -> Array: ...

    def log_probs(self, scores: Array, actions: Array) -> Array:
        """Zeros, for a head whose algorithm learns from replay and has no use for them."""
        return np.zeros(scores.shape[:-1], np.float32)

    def put_normals(self, noise: Array, normals: Array) -> None:
        """Makes the `noise` of the Box dimensions follow from these standard normal numbers [..., dimensions]."""
        noise[..., -normals.shape[-1] :] = normals * np.exp(self._arrays.get("log_std", 0))

    def probabilities(self, scores: Array) -> Array:
        raise ValueError("only a policy with Discrete actions has probabilities; this one's are Box")


class _Categorical(Head):
    def best(self, scores: Array) -> Array:
        actions: Array = scores.argmax(-1)
        return actions

    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        return generator.gumbel(size=(*batch, self._size)).astype(np.float32)

    def sample(self, scores: Array, noise: Array) -> Array:
        return self.best(scores + noise)

    def log_probs(self, scores: Array, actions: Array) -> Array:
        log_probs = _log_softmax(np.asfortranarray(scores))  # NumPy is slow along many short rows.
        return np.ascontiguousarray(np.take_along_axis(log_probs, actions[..., None], -1)[..., 0])

    def probabilities(self, scores: Array) -> Array:
        probabilities: Array = np.exp(_log_softmax(scores.astype(np.float64)))
        return probabilities


class _Greedy(_Categorical):
    """The outputs are values, or their distributions' logits or quantiles. A duelling head's first is the state's."""

    def __init__(self, settings: HeadSettings, arrays: Tree) -> None:
        super().__init__(settings, arrays)
        self._support = np.asarray(arrays.get("support", settings.support), np.float32)

    def scores(self, outputs: Array) -> Array:
        values = outputs.reshape(len(outputs), -1, self._settings.atoms)
        if self._settings.duelling:
            values = values[:, 1:] + (values[:, :1] - values[:, 1:].mean(1, keepdims=True))
        if len(self._support):
            values = (np.exp(_log_softmax(values)) * self._support).sum(-1, keepdims=True)
        return values.mean(-1) if self._settings.quantiles else values[..., 0]

    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        return np.empty((*batch, 0), np.float32)

    def sample(self, scores: Array, noise: Array) -> Array:
        return self.best(scores)

    def probabilities(self, scores: Array) -> Array:
        chosen: Array = np.arange(self._size) == self.best(scores)[..., None]
        return chosen.astype(np.float64)


class _Gaussian(Head):
    """The outputs are means. The deviations are learned, and the same for every observation."""

    def best(self, scores: Array) -> Array:
        return scores

    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        noise: Array = generator.standard_normal((*batch, self._size), np.float32) * np.exp(self._arrays["log_std"])
        return noise

    def sample(self, scores: Array, noise: Array) -> Array:
        actions: Array = scores + noise
        return actions

    def log_probs(self, scores: Array, actions: Array) -> Array:
        log_std = self._arrays["log_std"]
        gaps = np.multiply(actions - scores, np.exp(-log_std), order="F")  # NumPy is slow along many short rows.
        densities: Array = -0.5 * np.square(gaps).sum(-1) - (log_std + 0.5 * math.log(2 * math.pi)).sum()
        return np.asarray(densities, order="C")


class _Mixed(Head):
    """Independent choices, and then the dimensions of a `_Gaussian`."""

    def __init__(self, settings: HeadSettings, arrays: Tree) -> None:
        super().__init__(settings, arrays)
        self._options, self._table = sum(settings.sizes), option_table(settings.sizes)
        dimensions = replace(settings, actions=settings.actions - self._options)
        self._gaussian = _Gaussian(dimensions, {"log_std": arrays.get("log_std", np.zeros(0, np.float32))})

    def best(self, scores: Array) -> Array:
        return np.concatenate(
            [self._by_choice(scores).argmax(-1), scores[..., self._options :]],
            -1,
            dtype=np.float32,
            casting="unsafe",
        )

    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        gumbels = generator.gumbel(size=(*batch, self._options))
        return np.concatenate([gumbels, self._gaussian.noise(generator, *batch)], -1, dtype=np.float32)

    def sample(self, scores: Array, noise: Array) -> Array:
        return self.best(scores + noise)

    def log_probs(self, scores: Array, actions: Array) -> Array:
        chosen, dimensions = np.split(actions, [len(self._table)], -1)
        log_probs = np.take_along_axis(_log_softmax(self._by_choice(scores)), chosen[..., None].astype(np.int64), -1)
        total: Array = log_probs.sum((-2, -1)) + self._gaussian.log_probs(scores[..., self._options :], dimensions)
        return total

    def probabilities(self, scores: Array) -> Array:
        """Laid out as the mask is."""
        if not self._options:
            return super().probabilities(scores)
        probabilities: Array = np.exp(_log_softmax(self._by_choice(scores).astype(np.float64)))
        return probabilities[..., self._table < self._options]

    def _by_choice(self, scores: Array) -> Array:
        return np.where(self._table < self._options, scores.take(self._table, -1, mode="clip"), PADDING_LOGIT)


class _Squashed(Head):
    """The outputs are the means and then the log-deviations of a Gaussian, whose samples go through tanh."""

    def best(self, scores: Array) -> Array:
        actions: Array = np.tanh(scores[..., : self._size])
        return actions

    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        return generator.standard_normal((*batch, self._size), np.float32)

    def sample(self, scores: Array, noise: Array) -> Array:
        means, log_stds = scores[..., : self._size], scores[..., self._size :].clip(*LOG_STD_RANGE)
        actions: Array = np.tanh(means + np.exp(log_stds) * noise)
        return actions


class _Deterministic(_Squashed):
    """The action is the tanh of the outputs. A sample adds Gaussian noise to it."""

    def sample(self, scores: Array, noise: Array) -> Array:
        actions: Array = (self.best(scores) + self._arrays["action_noise"] * noise).clip(-1, 1)
        return actions


class _SometimesRandom(Head):
    """With probability epsilon, takes any legal action in place of another head's."""

    def __init__(self, inner: Head, settings: HeadSettings, arrays: Tree, epsilon_power: float) -> None:
        super().__init__(settings, arrays)
        self._inner, self._epsilon = inner, float(arrays["epsilon"]) ** epsilon_power

    def scores(self, outputs: Array) -> Array:
        return self._inner.scores(outputs)

    def best(self, scores: Array) -> Array:
        return self._inner.best(scores)

    def noise(self, generator: np.random.Generator, *batch: int) -> Array:
        uniforms = generator.random((*batch, 1 + self._size), np.float32)
        return np.concatenate([uniforms, self._inner.noise(generator, *batch)], -1)

    def put_normals(self, noise: Array, normals: Array) -> None:
        super().put_normals(noise, normals)
        noise[..., 1 : 1 + self._size] = nearly_uniform(normals)

    def sample(self, scores: Array, noise: Array) -> Array:
        own = self._inner.sample(scores, noise[..., 1 + self._size :])
        if not self._epsilon:
            return own
        at_random, uniforms = noise[..., 0] < self._epsilon, noise[..., 1 : 1 + self._size]
        if own.ndim == scores.ndim:  # Box actions
            return np.where(at_random[..., None], 2 * uniforms - 1, own)
        return np.where(at_random, np.where(self._legal(scores), uniforms, -1).argmax(-1), own)

    def probabilities(self, scores: Array) -> Array:
        own, legal = self._inner.probabilities(scores), self._legal(scores)
        mixed: Array = (1 - self._epsilon) * own + self._epsilon * legal / legal.sum(-1, keepdims=True)
        return mixed

    def _legal(self, scores: Array) -> Array:
        return scores[..., : self._size] > ILLEGAL_LOGIT


_HEADS: dict[str, type[Head]] = {
    "categorical": _Categorical,
    "greedy": _Greedy,
    "gaussian": _Gaussian,
    "mixed": _Mixed,
    "squashed": _Squashed,
    "deterministic": _Deterministic,
}


def make_head(settings: HeadSettings, arrays: Tree, epsilon_power: float = 1.0, own: Head | None = None) -> Head:
    """Gives the built-in head or the user's `own`, with the random actions of an off-policy algorithm."""
    head = own or _HEADS[settings.kind](settings, arrays)
    warms_up = "epsilon" in arrays and settings.kind != "mixed"  # which starts out random enough
    return _SometimesRandom(head, settings, arrays, epsilon_power) if warms_up else head


def nearly_uniform(normals: Array) -> Array:
    """Maps standard normal numbers to between 0 and 1. It is within 0.01 of their distribution function."""
    uniforms: Array = 0.5 + 0.5 * np.tanh(0.851 * normals)
    return uniforms


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    log_probs: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return log_probs
