"""Action distributions for the learner. Each takes the policy network's outputs, [N, size]."""

import math

from torch import Tensor

from trouper.networks.settings import ILLEGAL_LOGIT

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def categorical(logits: Tensor, mask: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities of `actions`, and entropies, over the legal actions."""
    if mask is not None:
        logits = logits.masked_fill(~mask, ILLEGAL_LOGIT)
    # Samples go last, so that CPU kernels vectorise over the many samples and not the few actions.
    log_probs = logits.t().contiguous().log_softmax(0)
    return log_probs.gather(0, actions[None])[0], -(log_probs.exp() * log_probs).sum(0)


def gaussian(means: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Log-densities of `actions`, and entropies, for independent dimensions."""
    log_volume = (log_std + _HALF_LOG_2PI).sum()
    distances = ((actions - means) * (-log_std).exp()).square().sum(-1)
    return -0.5 * distances - log_volume, (log_volume + 0.5 * len(log_std)).expand(len(means))
