"""A fragment as the observations that are worth keeping, env by env."""

from dataclasses import dataclass

import numpy as np

from trouper.arrays import Array, Tree
from trouper.experience import Fragment
from trouper.spaces import MASK


@dataclass(frozen=True)
class Visits:
    """Observations [N, ...] in order. A step that isn't terminal is followed by its next observation."""

    envs: Array
    observations: Tree
    actions: Array
    rewards: Array
    is_step: Array  # false for the last observation of a truncated episode, or of the fragment
    terminal: Array
    final: Array  # the last observation of an episode
    extras: Tree

    @staticmethod
    def of(fragment: Fragment, first_env: int, end_env: int, whole_episodes: bool = False) -> "Visits":
        """Leaves out filler steps. Observations after terminations have no value, and are kept for `whole_episodes`."""
        valid, ended = fragment.valid, fragment.terminated | fragment.truncated
        length = len(valid)
        kept = np.zeros((length + 1, valid.shape[1], 2), bool)  # at each time, what was acted on and how it ended
        kept[:-1, :, 0] = valid
        kept[1:, :, 0] |= valid & ~ended
        kept[:-1, :, 1] = valid & (ended if whole_episodes else ended & ~fragment.terminated)
        envs, times, kinds = np.nonzero(kept[:, first_env:end_env].swapaxes(0, 1))
        envs, final = envs + first_env, kinds == 1
        steps = np.minimum(times, length - 1), envs
        endings = np.cumsum(ended).reshape(ended.shape)[steps][final] - 1
        observations = {name: values[times, envs] for name, values in fragment.observations.items()}
        for name, values in observations.items():
            values[final] = fragment.final_observations[name][endings]
        if MASK in observations:  # An env need not say what would have been legal after the end.
            observations[MASK][~observations[MASK].any(1)] = True
        is_step = valid[steps] & ~final & (times < length)
        terminal = fragment.terminated[steps] & is_step
        actions, rewards = fragment.actions[steps], fragment.rewards[steps]
        extras = {name: values[steps] for name, values in fragment.extras.items()}
        return Visits(envs, observations, actions, rewards, is_step, terminal, final, extras)
