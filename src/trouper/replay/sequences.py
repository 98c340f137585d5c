"""Reading sequences of steps from a ring, for a recurrent policy (Kapturowski et al., 2019)."""

import numpy as np

from trouper.arrays import Array
from trouper.experience import MEMORY
from trouper.replay.layout import NO_STEP, Layout
from trouper.replay.messages import StoredSteps
from trouper.replay.ring import Ring
from trouper.replay.settings import ReplaySettings


def sequences(ring: Ring, layout: Layout, rows: Array, settings: ReplaySettings, gamma: float) -> StoredSteps:
    """Gives the L steps from each of S rows on, with the window of W observations that their hidden states need.

    A window runs on across episodes, so it needs no padding. Where one of its L rows is no step, such as an episode's
    last observation, the sequence's first step stands in. That was drawn as any other sample is.

    Observations are [S, W, ...], and there are no next ones. Actions, rewards and discounts are [S, L, ...], like the
    extras `picks` and `next_picks`, which say where each step's two observations are in its window. `fresh` [S, W]
    marks the episodes' starts, and `memory` [S, width] is the actor's hidden state before the window.
    """
    burn_in, length = settings.burn_in or 0, settings.sequence_length or 1
    envs, firsts = (column[:, None] for column in ring.places(rows))
    positions = firsts - burn_in + np.arange(settings.window)
    oldest, newest = ring.oldest[envs], ring.written[envs] - 1
    window = ring.rows_at(envs, positions.clip(oldest, newest))
    fresh = (positions <= oldest) | (ring.read("ahead", ring.rows_at(envs, positions - 1)) <= NO_STEP)

    learned = slice(burn_in, burn_in + length)
    is_step = (ring.read("ahead", window[:, learned]) != NO_STEP) & (positions[:, learned] <= newest)
    picks = burn_in + np.arange(length) * is_step
    steps = np.take_along_axis(window, picks, 1)
    rewards, discounts, later = ring.look_ahead(steps, settings.n_step, gamma)
    extras = {name: ring.read(name, window[:, 0] if name == MEMORY else steps) for name in layout.extras}
    extras |= {"fresh": fresh, "picks": picks, "next_picks": ring.places(later)[1] - positions[:, :1]}
    observations = {
        name: values.reshape(*window.shape, *values.shape[1:])
        for name, values in ring.observations(window.ravel()).items()
    }
    return StoredSteps(observations, ring.read("action", steps), rewards, discounts, {}, extras)
