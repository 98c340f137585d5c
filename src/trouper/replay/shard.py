"""A replay shard: the steps of a fixed range of envs, wherever it is hosted."""

import time
from dataclasses import dataclass

import numpy as np

from trouper.arrays import Array, State, Tree
from trouper.experience import Fragment, Owner, Play
from trouper.machine import release_freed_memory
from trouper.randomness import stream
from trouper.replay.hindsight import GoalReward, Hindsight
from trouper.replay.layout import Layout
from trouper.replay.messages import Feedback, SampleBatch, ShardStats, StoredSteps
from trouper.replay.priorities import BYTES_PER_ROW, LEAST_ERROR, Priorities, choose
from trouper.replay.ring import Ring
from trouper.replay.sequences import sequences
from trouper.replay.settings import ReplaySettings
from trouper.replay.visits import Visits

SEGMENT_BYTES = 16 * 2**20


@dataclass(frozen=True)
class ReplayPlan:
    """With several agents, each policy or team has shards of its own, to which each of its seats is an env."""

    index: int  # among all of the job's
    seed: int
    layout: Layout
    settings: ReplaySettings
    gamma: float
    envs: range  # among all of the job's, counted shard by shard
    slots: int  # for each env
    first_envs: tuple[int, ...]  # of each env shard, and then the number of all
    goal_reward: GoalReward | None = None  # with hindsight
    segment_bytes: int = SEGMENT_BYTES
    owner: Owner = ()
    first_peer: int = 0  # the index of its owner's first shard

    @property
    def memory(self) -> int:
        return round(len(self.envs) * self.slots * (self.layout.row_bytes + BYTES_PER_ROW))

    @property
    def peers(self) -> slice:
        """Its owner's shards, which are sampled as one buffer."""
        return slice(self.first_peer, self.first_peer + self.settings.shards)

    def envs_of(self, shard: int) -> range:
        """Those of an env shard's envs that are stored here, by their index in that shard."""
        first, end = self.first_envs[shard : shard + 2]
        return range(max(self.envs.start, first) - first, min(self.envs.stop, end) - first)


class ReplayShard:
    def __init__(self, plan: ReplayPlan) -> None:
        self._plan, self._settings = plan, plan.settings
        self._ring = Ring(plan.layout, len(plan.envs), plan.slots)
        self._priorities = Priorities(len(plan.envs) * plan.slots)
        hindsight, reward = plan.settings.hindsight, plan.goal_reward
        self._hindsight = Hindsight(hindsight, reward, plan.gamma) if hindsight and reward else None
        self._new_priority = 1.0
        self._segment_ends: list[Array] = []  # of those that still hold rows of the ring, oldest first
        self._gave_segment = False
        self._seconds = 0.0

    def add(self, feedback: Feedback | None, *collected: Fragment | Play) -> tuple[ShardStats, Tree | None]:
        """Applies the feedback, and then stores the fragments. Also gives a segment to save, if one is full."""
        started = time.perf_counter()
        if self._gave_segment:
            release_freed_memory()
        if feedback:
            self._apply(feedback)
        for own in collected:
            if fragment := own.fragments.get(self._plan.owner):
                self._store(fragment)
        oldest = self._ring.oldest
        self._segment_ends = [end for end in self._segment_ends if (end > oldest).any()]
        segment = self._full_segment() if self._settings.save else None
        self._gave_segment = segment is not None
        self._seconds += time.perf_counter() - started
        stats, self._seconds = self.stats(), 0.0
        return stats, segment

    def stats(self) -> ShardStats:
        return ShardStats(self._priorities.count, self._priorities.mass, len(self._segment_ends), self._seconds)

    def draw(self, for_round: int, count: int, *all_stats: ShardStats) -> SampleBatch:
        """This shard's part of `count` samples from all the shards, as if they were one buffer.

        Every shard draws the same owner for each sample, in proportion to their masses, and takes its own.
        """
        started, plan = time.perf_counter(), self._plan
        totals = np.cumsum([stats.mass for stats in all_stats[plan.peers]])
        owners = choose(totals, stream(plan.seed, "replay", for_round).random(count if totals[-1] else 0))
        places = np.flatnonzero(owners == plan.index - plan.first_peer)
        rows = self._priorities.draw(len(places), stream(plan.seed, "replay", for_round, plan.index))
        priorities = self._priorities.values.take(rows)
        draw = SampleBatch(places, self._ring.ids(rows), priorities, self._read(rows, for_round), plan.owner)
        self._seconds += time.perf_counter() - started
        return draw

    def state(self) -> State:
        """Everything but the rows that are in segments."""
        ring = self._ring
        priorities = self._priorities.values.reshape(-1, self._plan.slots)[:, : ring.written.max()]
        return {
            "ring": ring.state(),
            "rows": ring.copy_out(self._first_unsaved(), ring.written),
            "priorities": priorities.astype(np.float32 if self._settings.prioritized else np.bool_),
            "new_priority": self._new_priority,
            "segment_ends": list(self._segment_ends),
            "hindsight": self._hindsight.state() if self._hindsight else None,
        }

    def load_segment(self, segment: Tree) -> None:
        """Takes each saved segment, oldest first, before `load`."""
        self._ring.copy_in(segment)

    def load(self, state: State) -> None:
        self._ring.load(state["ring"])
        self._ring.copy_in(state["rows"])
        for env, priorities in enumerate(state["priorities"]):
            for first in range(0, len(priorities), 2**16):  # in parts, to need little memory besides
                part = priorities[first : first + 2**16]
                self._priorities.set(env * self._plan.slots + first + np.arange(len(part)), part)
        self._new_priority = state["new_priority"]
        self._segment_ends = [np.array(end) for end in state["segment_ends"]]
        if self._hindsight:
            self._hindsight.load(state["hindsight"])

    def close(self) -> None:
        if self._plan.goal_reward:
            self._plan.goal_reward.close()

    def _read(self, rows: Array, for_round: int) -> StoredSteps:
        plan = self._plan
        if self._hindsight:
            return self._hindsight.transitions(self._ring, rows, stream(plan.seed, "hindsight", for_round, plan.index))
        if self._settings.sequence_length:
            return sequences(self._ring, plan.layout, rows, self._settings, plan.gamma)
        return self._ring.transitions(rows, self._settings.n_step, plan.gamma)

    def _apply(self, feedback: Feedback) -> None:
        def priority(errors: Array) -> Array:
            priorities: Array = (errors.astype(np.float64) + LEAST_ERROR) ** self._settings.alpha
            return priorities

        rows, held = self._ring.find(feedback.ids[self._plan.index])
        held &= self._priorities.values.take(rows) > 0
        self._priorities.set(rows[held], priority(feedback.errors[self._plan.index][held]))
        # The highest of this round and not of all time, which one early outlier would set for good.
        if len(errors := np.concatenate(feedback.errors[self._plan.peers])):
            self._new_priority = float(priority(errors.max(keepdims=True))[0])

    def _store(self, fragment: Fragment) -> None:
        own = self._plan.envs_of(fragment.shard)
        visits = Visits.of(fragment, own.start, own.stop, self._plan.layout.whole_episodes)
        change = self._ring.append(visits, visits.envs + self._plan.first_envs[fragment.shard] - self._plan.envs.start)
        self._priorities.set(change.new, self._new_priority)
        self._priorities.set(change.void, 0.0)
        if self._hindsight:
            self._hindsight.observe(visits, int(self._ring.read("age", change.new).max(initial=0)) + 1)

    def _full_segment(self) -> Tree | None:
        first = self._first_unsaved()
        end = np.maximum(first, self._ring.written - 1)  # An env's last row may still change.
        if (end - first).sum() * self._plan.layout.row_bytes < self._plan.segment_bytes:
            return None
        self._segment_ends.append(end)
        return self._ring.copy_out(first, end)

    def _first_unsaved(self) -> Array:
        oldest = self._ring.oldest
        return np.maximum(oldest, self._segment_ends[-1]) if self._segment_ends else oldest
