"""One learning policy's or team's moves in one shard, gathered into the same fragments as a single agent's."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trouper.arrays import Array, State, Tree, along
from trouper.experience import MEMORY
from trouper.rollout.table import Move

_ACTION, _LOG_PROB, _MEMORY, _SLOT = (
    "action",
    "log_prob",
    "memory",
    "lane",
)  # as checkpoints hold them; no leaf has these


@dataclass(frozen=True)
class Shape:
    length: int
    least_columns: int  # so that every learner has some of every minibatch
    return_gamma: float | None
    seats: Array | None = None  # for a replay: the slots, each of which has the same column in every fragment
    reward_shape: tuple[int, ...] = ()


class TrajectoryBuilder:
    """Builds trajectories from the moves of agents that may take turns.

    A move stays open, gathering rewards, until its agent sees the outcome: at its next turn, or at its end.

    One that is still open when a fragment ends goes into the next.
    """

    _count: int
    _next: Array  # for each move: a later one; or from -2 down, one of the outcomes; or -1 while it is open

    def __init__(self, slots: int, shape: Shape) -> None:
        self._shape, self._running = shape, np.zeros((slots, *shape.reward_shape))
        self._open = np.full(slots, -1)  # each slot's move
        self._begin({}, self._running[:0])

    @property
    def waiting(self) -> Array:
        """For each slot, whether it has an open move."""
        return self._open >= 0

    def add(self, move: Move) -> None:
        ids, before = self._count + np.arange(len(move.slots)), self._open[move.slots]
        self._next[before[before >= 0]] = ids[before >= 0]
        self._open[move.slots], self._count = ids, self._count + len(ids)
        self._moves.append(
            move.observations
            | {_ACTION: move.actions, _LOG_PROB: move.log_probs, _MEMORY: move.memory, _SLOT: move.slots}
        )

    def pay(self, rewards: Array) -> None:
        """Takes one for each slot."""
        slots = np.flatnonzero(self.waiting)
        self._rewards[self._open[slots]] += rewards[slots]

    def close(self, slots: Array, outcomes: Tree, terminated: Array | bool, truncated: Array | bool) -> None:
        """With neither flag, the agent goes on in the next fragment."""
        ids = self._open[slots]
        self._next[ids] = -2 - self._outcome_count - np.arange(len(ids))
        self._terminated[ids], self._truncated[ids], self._open[slots] = terminated, truncated, -1
        self._outcomes.append(outcomes)
        self._outcome_count += len(ids)

    def take(self) -> dict[str, Any] | None:
        """The closed moves, as the arrays of a `Fragment`. None if there are none.

        Each slot's moves follow one another down the columns, so no row is spent on waiting for a turn. Where a move's
        outcome is not the row below, it is marked as truncated, and bootstraps from that outcome. A replay joins each
        column to that of the next fragment, so there the outcome is always put in the row below.
        """
        if not self._count:
            return None
        moves = {name: np.concatenate([part[name] for part in self._moves]) for name in self._moves[0]}
        following, rewards = self._next[: self._count], self._rewards[: self._count]
        closed, still_open = np.flatnonzero(following != -1), np.flatnonzero(following == -1)
        arrays = self._lay_out(moves, closed[np.argsort(moves[_SLOT][closed], kind="stable")]) if len(closed) else None
        self._begin({name: values[still_open] for name, values in moves.items()}, rewards[still_open])
        return arrays

    def drop(self, slots: Array) -> None:
        """Between fragments: forgets the open moves of slots, given as flags, whose episodes are lost."""
        if self._count:
            kept = ~slots[self._moves[0][_SLOT]]
            self._begin(
                {name: values[kept] for name, values in self._moves[0].items()}, self._rewards[: self._count][kept]
            )
        self._running = np.where(along(slots, self._running), 0, self._running)

    def state(self) -> State:
        """Between fragments."""
        moves = self._moves[0] if self._count else {}
        return {"moves": moves, "rewards": self._rewards[: self._count].copy(), "running": self._running}

    def load(self, state: State) -> None:
        self._begin(state["moves"], state["rewards"])
        self._running = state["running"]

    def _begin(self, moves: Tree, rewards: Array) -> None:
        room = len(self._open) * (self._shape.length + 1)
        self._moves, self._count = [moves] if len(rewards) else [], len(rewards)
        self._outcomes, self._outcome_count = list[Tree](), 0
        self._next = np.full(room, -1)
        self._rewards = np.zeros((room, *self._shape.reward_shape))
        self._terminated, self._truncated = np.zeros((2, room), bool)
        self._rewards[: len(rewards)], self._open[:] = rewards, -1
        if len(rewards):
            self._open[moves[_SLOT]] = np.arange(len(rewards))

    def _lay_out(self, moves: Tree, order: Array) -> dict[str, Any]:
        slots = moves[_SLOT][order]
        places = self._places(slots, remembers=bool(moves[_MEMORY].shape[1]))
        valid, ids = places >= 0, order.take(places, mode="clip")  # Filler repeats a real move, so it is legal.
        following = np.where((following := self._next.take(ids)) >= 0, following, self._count - 2 - following)
        shown = np.vstack([ids, np.where(valid[-1], following[-1], order[0])])
        terminated, truncated = self._terminated.take(ids) & valid, self._truncated.take(ids) & valid
        is_for_replay, remembers = self._shape.seats is not None, bool(moves[_MEMORY].shape[1])
        if is_for_replay:
            shown[1:] = np.where(valid & ~terminated & ~truncated, following, shown[1:])
        truncated |= valid & ~terminated & (shown[1:] != following)
        finals, names = following[terminated | truncated], moves.keys() - {_ACTION, _LOG_PROB, _MEMORY, _SLOT}
        seen = {
            name: np.concatenate([moves[name], *(part[name] for part in self._outcomes)])
            for name in moves
            if name in names
        }
        running, rewards = self._running_returns(slots, order), self._rewards.take(ids, 0).astype(np.float32)
        counts = along(valid, rewards)
        return {
            "observations": {name: values.take(shown, 0) for name, values in seen.items()},
            "actions": moves[_ACTION].take(ids, 0),
            "log_probs": moves[_LOG_PROB].take(ids),
            "rewards": np.where(counts, rewards, 0),
            "terminated": terminated,
            "truncated": truncated,
            "valid": valid,
            "steps": len(order),
            "running_returns": np.empty(rewards[:0].shape) if running is None else np.where(counts, running[places], 0),
            "memory": moves[_MEMORY][ids[0]],
            "final_observations": {name: values.take(finals, 0) for name, values in seen.items()},
            "extras": {MEMORY: moves[_MEMORY].take(ids, 0)} if is_for_replay and remembers else {},
        }

    def _places(self, slots: Array, remembers: bool) -> Array:
        """For each of the fragment's [T, B] cells, which of the moves with these sorted slots it holds, or -1.

        A memory is known only at the top of a column, so then each slot has a column to itself.
        """
        length, count = self._shape.length, len(slots)
        if self._shape.seats is not None:
            tops = np.searchsorted(slots, self._shape.seats)
        else:
            tops = _firsts(slots) if remembers else np.arange(0, count, length)
            tops = np.pad(tops, (0, max(0, self._shape.least_columns - len(tops))), constant_values=count)
        places = tops + np.arange(length)[:, None]
        return np.where(places < np.append(tops[1:], count), places, -1)

    def _running_returns(self, slots: Array, order: Array) -> Array | None:
        if (gamma := self._shape.return_gamma) is None:
            return None
        rewards, ended = self._rewards[order].astype(np.float32), (self._terminated | self._truncated)[order]
        returns, self._running = np.empty(rewards.shape), self._running.copy()
        counts = np.diff(firsts := _firsts(slots), append=len(slots))
        for rank in range(counts.max()):
            at = firsts[counts > rank] + rank
            returns[at] = self._running[slots[at]] + rewards[at]
            self._running[slots[at]] = gamma * returns[at] * ~along(ended[at], returns)
        return returns


def _firsts(slots: Array) -> Array:
    return np.flatnonzero(np.diff(slots, prepend=-1))
