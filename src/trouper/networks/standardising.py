"""From an observation's running moments to what is subtracted from it and what it is divided by."""

from typing import Any

from trouper.networks.settings import VARIANCE_FLOOR
from trouper.spaces import Leaf


def shift_and_divisor(leaf: Leaf, mean: Any, variance: Any) -> tuple[Any, Any]:
    """It takes the flat float64 moments of each element, as NumPy's arrays or as tensors, and gives the same."""
    if leaf.shared_axes:  # Each element has as many samples, so this gives the moments of them all together.
        means, variances = mean.reshape(leaf.shape), variance.reshape(leaf.shape)
        pooled = means.mean(leaf.shared_axes, keepdims=True)
        spread = (variances + (means - pooled) ** 2).mean(leaf.shared_axes, keepdims=True)
        mean, variance = ((0 * means + moment).reshape(-1) for moment in (pooled, spread))
    divisor = (variance + VARIANCE_FLOOR) ** 0.5
    if not leaf.keeps_flags:
        return mean, divisor
    # Samples that are all 0 or 1 have a variance of mean * (1 - mean). The margin is for rounding.
    is_flag = abs(variance - mean * (1 - mean)) <= 1e-9 * variance + 1e-12 * abs(mean)
    return mean * ~is_flag, divisor * ~is_flag + is_flag
