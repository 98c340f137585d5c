"""Gathering an evaluation's steps into whole episodes."""

from collections.abc import Callable

import numpy as np

from trouper.arrays import Array, Tree
from trouper.envs.batch import Outcome

Sink = Callable[[Tree, Array, Array, bool, bool], None]
"""Takes an episode's observations, actions and rewards, and whether it was terminated and truncated."""


class Recorder:
    def __init__(self, sink: Sink) -> None:
        self._sink, self._steps = sink, dict[int, list[tuple[Tree, Array, float]]]()

    def add(self, before: Tree, actions: Array, outcome: Outcome, after: Tree, playing: Array, last: bool) -> None:
        """One step of the envs that are `playing`. After the `last`, their episodes are truncated."""
        ended = outcome.terminated | outcome.truncated
        over = ended & ~np.asarray(outcome.continues)
        for env in np.flatnonzero(playing).tolist():
            steps = self._steps.setdefault(env, [])
            steps.append(
                ({name: rows[env].copy() for name, rows in before.items()}, actions[env], outcome.rewards[env])
            )
            if not (over[env] or last):
                continue
            source, row = (outcome.final_observations, ended[:env].sum()) if over[env] else (after, env)
            assert source
            seen, chosen, rewards = zip(*self._steps.pop(env), strict=True)
            observations = {name: np.array([*(own[name] for own in seen), source[name][row]]) for name in before}
            terminated = bool(over[env] and outcome.terminated[env])
            truncated = bool(outcome.truncated[env]) or not terminated
            self._sink(observations, np.array(chosen), np.array(rewards, np.float64), terminated, truncated)
