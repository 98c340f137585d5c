"""Returns and losses, as pure functions of tensors. docs/parts.md describes them."""

from trouper.losses.distributional import project, quantile_huber_loss
from trouper.losses.entropy import new_log_temperature, temperature_loss
from trouper.losses.imitation import imitation_loss
from trouper.losses.policy_gradient import approximate_kl, bounds_loss, clipped_surrogate_loss
from trouper.losses.returns import gae, vtrace
from trouper.losses.value import clipped_value_loss, expectile_loss

__all__ = [
    "approximate_kl",
    "bounds_loss",
    "clipped_surrogate_loss",
    "clipped_value_loss",
    "expectile_loss",
    "gae",
    "imitation_loss",
    "new_log_temperature",
    "project",
    "quantile_huber_loss",
    "temperature_loss",
    "vtrace",
]
