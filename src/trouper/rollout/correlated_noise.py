"""Exploration noise that changes slowly from step to step."""

import numpy as np

from trouper.arrays import Array
from trouper.randomness import stream
from trouper.rollout.setup import Setup, ShardPlan


def correlated_normals(setup: Setup, plan: ShardPlan, fragment: int, last: Array | None) -> Array:
    """Gives a fragment's noise [T, B, dimensions], which goes on from the `last` row of the fragment before.

    It is a first-order autoregressive process, the discrete form of Ornstein and Uhlenbeck's. Each number alone is
    standard normal, so each action alone still has the policy's distribution.
    """
    action, correlation = setup.spaces.action, plan.correlation_in(fragment)
    shape = plan.length, plan.envs, action.size - sum(action.sizes)
    normals = stream(setup.seed, "correlated noise", plan.index, fragment).standard_normal(shape, np.float32)
    for row in normals:
        if last is not None:
            row[:] = correlation * last + (1 - correlation**2) ** 0.5 * row
        last = row
    return normals
