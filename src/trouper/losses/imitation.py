"""The loss of a policy that copies given actions."""

import math

import torch
from torch import Tensor

from trouper.distributions import Distribution, Gaussian, Mixed, SquashedGaussian
from trouper.logits import LOG_STD_RANGE

_LEAST_LOG_STD = -5.0  # A deterministic expert would otherwise drive it down for ever.


def imitation_loss(policy: Distribution, actions: Tensor) -> Tensor:
    """Gives each sample's cross-entropy for choices, and its squared error for the dimensions of a Gaussian."""
    if isinstance(policy, SquashedGaussian):
        return _regression(policy.mode(), policy.gaussian.log_std, actions)
    if isinstance(policy, Gaussian):
        return _regression(policy.mean, policy.log_std, actions)
    if isinstance(policy, Mixed) and policy.gaussian:
        continuous = actions[:, -policy.gaussian.mean.shape[1] :]
        return imitation_loss(policy.gaussian, continuous) - policy.choices().log_prob(actions)
    return -policy.log_prob(actions)


def _regression(means: Tensor, log_stds: Tensor, actions: Tensor) -> Tensor:
    """The deviations learn the size of the errors, to explore with later, and have no effect on the means.

    A Gaussian's likelihood would give up on the states where it errs, and through tanh, an action at a bound has none.
    """
    squares, log_stds = (means - actions).square(), log_stds.clamp(max=LOG_STD_RANGE[1])
    variances = (2 * log_stds).exp()
    negative_log_likelihoods = 0.5 * (squares.detach() + math.exp(2 * _LEAST_LOG_STD)) / variances + log_stds
    scale = variances.detach().clamp(max=1)  # to that of the squares, since both share the hidden layers
    return torch.sum(squares + scale * (negative_log_likelihoods - negative_log_likelihoods.detach()), 1)
