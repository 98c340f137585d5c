"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495), applied as samples are drawn."""

from typing import Protocol

import numpy as np

from trouper.arrays import Array, State
from trouper.replay.layout import TERMINAL
from trouper.replay.messages import StoredSteps
from trouper.replay.ring import Ring
from trouper.replay.settings import HindsightSettings
from trouper.replay.visits import Visits
from trouper.spaces import ACHIEVED_GOAL, DESIRED_GOAL

_LOWEST = float(np.finfo(np.float32).min)


class GoalReward(Protocol):
    def __call__(self, achieved: Array, desired: Array) -> Array:
        """Gives the env's `compute_reward` for each pair of goals."""

    def close(self) -> None: ...


class Hindsight:
    """Gives some steps a goal that their episode achieved, with the reward and the ending that go with that goal.

    Whether a goal's reward ends an episode is read from the stored steps. It does if it is higher than that of any step
    that went on, once some step has terminated with such a reward. That holds for sparse rewards and for dense ones.
    """

    def __init__(self, settings: HindsightSettings, reward: GoalReward, gamma: float) -> None:
        self._settings, self._reward, self._gamma = settings, reward, gamma
        self._best_going_on = self._best_ending = _LOWEST
        self._longest = 0  # episode so far, in steps

    def observe(self, visits: Visits, longest: int) -> None:
        """Takes visits that are being stored, and the length so far of the longest of their episodes."""
        self._longest = max(self._longest, longest)
        if len(steps := np.flatnonzero(visits.is_step)):
            goals = visits.observations[ACHIEVED_GOAL][steps + 1], visits.observations[DESIRED_GOAL][steps]
            rewards = self._reward(*goals)
            self._best_ending = float(rewards[visits.terminal[steps]].max(initial=self._best_ending))
            # At a time limit, an env may report only the truncation.
            self._best_going_on = float(rewards[~visits.final[steps + 1]].max(initial=self._best_going_on))

    def transitions(self, ring: Ring, rows: Array, generator: np.random.Generator) -> StoredSteps:
        steps, goals = ring.transitions(rows, 1, self._gamma), self._settings.goals
        chosen = np.flatnonzero(generator.random(len(rows)) < goals / (goals + 1))
        if not len(chosen):
            return steps
        envs, positions = ring.places(rows[chosen])
        following = ring.observations(ring.rows_at(envs, positions + 1))
        achieved, old = following[ACHIEVED_GOAL], steps.observations[DESIRED_GOAL][chosen]
        new = ring.read(ACHIEVED_GOAL, ring.rows_at(envs, self._goal_positions(ring, envs, positions, generator)))
        new = following[DESIRED_GOAL] = steps.observations[DESIRED_GOAL][chosen] = new.astype(old.dtype)
        for name, values in following.items():
            steps.next_observations[name][chosen] = values

        # Only the goal's part of the reward is replaced, so a cost of control or of a crash stays.
        old_rewards, new_rewards = self._reward(achieved, old), self._reward(achieved, new)
        steps.rewards[chosen] += new_rewards - old_rewards
        if self._best_ending > self._best_going_on:
            has_failed = (ring.read("ahead", rows[chosen]) == TERMINAL) & (old_rewards <= self._best_going_on)
            steps.discounts[chosen] = np.where(has_failed | (new_rewards > self._best_going_on), 0, self._gamma)
        return steps

    def state(self) -> State:
        return {"going_on": self._best_going_on, "ending": self._best_ending, "longest": self._longest}

    def load(self, state: State) -> None:
        self._best_going_on, self._best_ending, self._longest = state["going_on"], state["ending"], state["longest"]

    def _goal_positions(self, ring: Ring, envs: Array, positions: Array, generator: np.random.Generator) -> Array:
        """For an episode that is under way, it draws from the steps so far."""
        starts = positions - ring.read("age", ring.rows_at(envs, positions))
        # A bisection finds the episode's last row. Any later one has a lower age than it would in this episode.
        lasts, beyond = positions + 1, np.minimum(ring.written[envs], starts + self._longest + 1)
        while (beyond - lasts > 1).any():
            middles = (lasts + beyond) // 2
            is_inside = ring.read("age", ring.rows_at(envs, middles)) == middles - starts
            lasts, beyond = np.where(is_inside, middles, lasts), np.where(is_inside, beyond, middles)
        if self._settings.strategy == "final":
            return lasts
        firsts = positions if self._settings.strategy == "future" else np.maximum(starts, ring.oldest[envs])
        return generator.integers(firsts + 1, lasts + 1)
