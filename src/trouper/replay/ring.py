"""Preallocated storage that keeps each observation, and each frame of a stack, once."""

from typing import NamedTuple

import numpy as np

from trouper.arrays import Array, State, Tree, along
from trouper.replay.layout import NO_STEP, TERMINAL, Layout
from trouper.replay.messages import StoredSteps
from trouper.replay.visits import Visits


class Change(NamedTuple):
    """The rows that can be sampled now and couldn't before, and then those that can't."""

    new: Array
    void: Array


class Ring:
    """It has `slots` rows for each env, so that an episode's rows are neighbours however shards interleave.

    A position counts an env's rows from its first ever. A row is an index into the columns.
    """

    def __init__(self, layout: Layout, envs: int, slots: int) -> None:
        self._layout, self._stacks, self._envs, self._slots = layout, layout.stacks, envs, slots
        self._columns = {
            name: np.zeros((envs * slots, *shape), dtype) for name, (shape, dtype) in layout.columns.items()
        }
        self.written = np.zeros(envs, np.int64)  # each env's next position
        self._under_way = np.zeros(envs, bool)  # whether its last row opens its next fragment

    @property
    def oldest(self) -> Array:
        """Each env's first position that hasn't been overwritten."""
        return np.maximum(self.written - self._slots, 0)

    def append(self, visits: Visits, envs: Array) -> Change:
        """Adds each visit to its env. Only an env's last row is ever changed, when its step arrives."""
        opens, closes = np.diff(envs, prepend=-1) != 0, np.diff(envs, append=-1) != 0
        resumes = np.zeros(len(envs), bool)
        resumes[opens] = self._is_last_row(envs[opens], {n: v[opens] for n, v in visits.observations.items()})
        frames = {name: self._stacks.split(name, visits.observations[name]) for name in self._stacks.outer_sizes}
        spans, behind = self._share_frames(frames, envs, opens, resumes)
        ages = self._ages(visits, envs, opens, resumes) if self._layout.whole_episodes else None

        ends = np.cumsum(spans)
        lane_starts = (self.written[envs] - resumes - (ends - spans))[opens]
        positions = lane_starts[np.cumsum(opens) - 1] + ends - 1
        self.written[envs[closes]] = positions[closes] + 1
        self._under_way[envs[closes]] = (~visits.is_step & ~visits.final)[closes]

        # From here on there is an entry for each row: `owners` are their visits, and `backs` count back from those.
        owners = np.repeat(np.arange(len(envs)), spans)
        backs = ends[owners] - 1 - np.arange(len(owners))
        fits = positions[owners] - backs >= self.oldest[envs[owners]]
        owners, backs = owners[fits], backs[fits]
        rows = self.rows_at(envs[owners], positions[owners] - backs)
        is_step = visits.is_step[owners] & (backs == 0)
        columns = self._columns
        for name, values in visits.observations.items():
            columns[name][rows] = frames[name][owners, :, -1 - backs] if name in frames else values[owners]
        columns["action"][rows] = visits.actions[owners]
        columns["reward"][rows] = visits.rewards[owners] * along(is_step, visits.rewards)
        columns["ahead"][rows] = np.where(visits.terminal, TERMINAL, np.roll(spans, -1))[owners] * is_step
        columns["behind"][rows] = behind[owners] * (backs == 0)
        for name in self._layout.extras:
            columns[name][rows] = visits.extras[name][owners] if name in visits.extras else 0
        if ages is not None:
            columns["age"][rows] = ages[owners]
        return Change(rows[is_step], np.concatenate([rows[~is_step], self._torn_stacks(envs[opens])]))

    def transitions(self, rows: Array, n_step: int, gamma: float) -> StoredSteps:
        rewards, discounts, later = self.look_ahead(rows, n_step, gamma)
        return StoredSteps(
            self.observations(rows), self.read("action", rows), rewards, discounts, self.observations(later)
        )

    def look_ahead(self, rows: Array, n_step: int, gamma: float) -> tuple[Array, Array, Array]:
        """Gives the discounted rewards, the discounts, and the rows that are `n_step` steps later.

        It looks fewer steps ahead at the end of an episode, and at the newest steps.
        """
        rewards = np.zeros(rows.shape + self._layout.reward_shape, np.float32)
        discounts, later = np.ones(rows.shape, np.float32), rows
        factors = np.array([0, 1, gamma], np.float32)  # of the discount, by the sign of `ahead`
        for step in range(n_step):
            ahead, counted = self._columns["ahead"].take(later), discounts
            if step and self._layout.truncations:
                goes_on = ~self.read(self._layout.truncations, later).any(-1)
                ahead, counted = ahead * goes_on, discounts * goes_on
            rewards += along(counted, rewards) * self.read("reward", later)
            discounts *= factors.take(np.sign(ahead) + 1)
            later = self._moved(later, np.maximum(ahead, NO_STEP))
        return rewards, discounts, later

    def read(self, column: str, rows: Array) -> Array:
        return self._columns[column].take(rows, 0)

    def observations(self, rows: Array) -> Tree:
        observations, frames = {}, rows
        if self._stacks.outer_sizes:
            backs = np.minimum(np.arange(self._stacks.depth)[::-1], self._columns["behind"][rows, None])
            frames = self._moved(rows[:, None], -backs)
        for leaf in self._layout.spaces.leaves:
            column = self._columns[leaf.name]
            stacked = leaf.name in self._stacks.outer_sizes
            values = column.take(frames, 0).swapaxes(1, 2) if stacked else column.take(rows, 0)
            observations[leaf.name] = values.reshape(len(rows), *leaf.shape)
        return observations

    def rows_at(self, envs: Array, positions: Array) -> Array:
        rows: Array = envs * self._slots + positions % self._slots
        return rows

    def places(self, rows: Array) -> tuple[Array, Array]:
        """Gives the env and the position of what each of these rows holds now."""
        envs, slots = np.divmod(rows, self._slots)
        newest = self.written[envs] - 1
        return envs, newest - (newest - slots) % self._slots

    def ids(self, rows: Array) -> Array:
        """Names for what these rows hold now, which nothing stored later will share."""
        envs, positions = self.places(rows)
        ids: Array = positions * self._envs + envs
        return ids

    def find(self, ids: Array) -> tuple[Array, Array]:
        """The rows that these had, and whether they still have them."""
        positions, envs = np.divmod(ids, self._envs)
        return self.rows_at(envs, positions), positions >= self.oldest[envs]

    def copy_out(self, first: Array, end: Array) -> Tree:
        """Each env's rows from position `first` up to `end`."""
        rows = self._between(first, end)
        return {"first": first.copy(), "end": end.copy()} | {n: c.take(rows, 0) for n, c in self._columns.items()}

    def copy_in(self, part: Tree) -> None:
        rows = self._between(part["first"], part["end"])
        for name, column in self._columns.items():
            column[rows] = part[name]

    def state(self) -> State:
        """Everything but the rows."""
        return {"written": self.written.copy(), "under_way": self._under_way.copy()}

    def load(self, state: State) -> None:
        self.written[:], self._under_way[:] = state["written"], state["under_way"]

    def _is_last_row(self, envs: Array, observations: Tree) -> Array:
        """Whether these go on from where their envs stopped. After an inexact resume, they don't."""
        same: Array = self._under_way[envs]
        for name, held in self.observations(self._last_rows(envs)).items():
            same &= (held == observations[name]).all(tuple(range(1, held.ndim)))
        return same

    def _ages(self, visits: Visits, envs: Array, opens: Array, resumes: Array) -> Array:
        """Each visit takes one row, since whole episodes share no frames."""
        indices, first_ages = np.arange(len(envs)), np.zeros(len(envs), np.int64)
        first_ages[resumes] = self._columns["age"][self._last_rows(envs[resumes])]
        since = np.maximum.accumulate(indices * (opens | np.roll(visits.final, 1)))
        ages: Array = first_ages[since] + indices - since
        return ages

    def _share_frames(self, frames: Tree, envs: Array, opens: Array, resumes: Array) -> tuple[Array, Array]:
        """How many rows each visit takes, and its `behind`. Frames are shared only where they are equal."""
        depth, indices, fresh = self._stacks.depth, np.arange(len(envs)), opens.copy()
        for stack in frames.values():
            fresh[1:] |= (stack[1:, :, :-1] != stack[:-1, :, 1:]).any((1, 2, 3))
        repeats = np.ones((np.count_nonzero(fresh), depth - 1), bool)
        for stack in frames.values():
            repeats &= (stack[fresh, :, 1:] == stack[fresh, :, :-1]).all((1, 3))
        behind = np.zeros(len(envs), np.int64)
        behind[fresh] = depth - 1 - np.cumprod(repeats, 1).sum(1)
        spans = np.where(resumes, 1, behind + 1)
        behind[resumes] = self._columns["behind"][self._last_rows(envs[resumes])]
        since = np.maximum.accumulate(indices * fresh)
        return spans, np.minimum(behind[since] + indices - since, depth - 1)

    def _torn_stacks(self, envs: Array) -> Array:
        """The oldest rows, where some of their frames have been overwritten."""
        offsets = np.arange(self._stacks.depth - 1)
        rows = self.rows_at(envs[:, None], self.oldest[envs, None] + offsets)
        torn: Array = rows[self._columns["behind"][rows] > offsets]
        return torn

    def _last_rows(self, envs: Array) -> Array:
        return self.rows_at(envs, self.written[envs] - 1)

    def _moved(self, rows: Array, by: Array) -> Array:
        return self.rows_at(rows // self._slots, rows + by)

    def _between(self, first: Array, end: Array) -> Array:
        counts = end - first
        envs = np.repeat(np.arange(self._envs), counts)
        return self.rows_at(envs, np.arange(len(envs)) + (end - np.cumsum(counts))[envs])
