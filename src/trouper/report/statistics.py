"""Interquartile means and their bootstrap intervals, as Agarwal et al. advise (2021, arXiv:2108.13264)."""

from typing import NamedTuple

import numpy as np

from trouper.arrays import Array

_RESAMPLES, _NUMBERS_AT_ONCE = 2000, 2**22


class Estimate(NamedTuple):
    middle: Array
    low: Array  # like the next, of the 95% interval
    high: Array


def interquartile_mean(scores: Array) -> Array:
    """Along the last axis, without the lowest and the highest quarter, each rounded down."""
    cut = scores.shape[-1] // 4
    means: Array = np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(-1)
    return means


def estimate(scores: Array) -> Estimate:
    """From [points, runs]. Whole runs are resampled, and always in the same way."""
    points, runs = scores.shape
    picks = np.random.default_rng(0).integers(runs, size=(_RESAMPLES if runs > 1 else 1, runs))
    parts = np.array_split(scores, min(points, 1 + points * picks.size // _NUMBERS_AT_ONCE))
    means = np.concatenate([interquartile_mean(part[:, picks]) for part in parts])
    return Estimate(interquartile_mean(scores), *np.percentile(means, [2.5, 97.5], axis=1))
