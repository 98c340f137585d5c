"""Following a shard's games for one policy, or for one team, and giving its moves to a `TrajectoryBuilder`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from trouper.arrays import Array, State, Tree
from trouper.envs.games.base import Turn
from trouper.networks.team_layout import ACTING, LEFT, PRESENT, RESPAWNED, SIDE, TRUNCATED, TeamLayout, joint_name
from trouper.rollout.agent_spec import Team
from trouper.rollout.table import Move, Table
from trouper.rollout.trajectory_builder import Shape, TrajectoryBuilder
from trouper.spaces import MASK


class MoveLog(Protocol):
    builder: TrajectoryBuilder

    def before_step(self, table: Table, policies: Team) -> None: ...

    def after_step(self, table: Table, moves: Sequence[Move], turn: Turn, rewards: Array) -> None:
        """The `rewards` [B, A] are the turn's, after any clipping."""

    def end_fragment(self, table: Table) -> None:
        """Closes the moves whose outcomes can be seen already."""

    def state(self) -> State: ...

    def load(self, state: State, restarted: Array) -> None:
        """It forgets what was under way in the envs that had to be `restarted`."""


class PolicyLog:
    """The moves of a policy's agents, each on its own."""

    def __init__(self, player: int, role: int, envs: int, agents: int, shape: Shape) -> None:
        self._key, self._agents = (player, role), agents
        self.builder = TrajectoryBuilder(envs * agents, shape)

    def before_step(self, table: Table, policies: Team) -> None:
        """A move holds all that it needs."""

    def after_step(self, table: Table, moves: Sequence[Move], turn: Turn, rewards: Array) -> None:
        """An agent that is left over at its game's end is terminated."""
        for move in moves:
            if (move.player, move.role) == self._key:
                self.builder.add(move)
        self.builder.pay(rewards.ravel())
        ended = turn.terminated | turn.truncated | turn.over[:, None]
        if len(slots := np.flatnonzero(ended.ravel() & self.builder.waiting)):
            truncated, outcomes = turn.truncated.take(slots), table.games.view(slots, for_critic=True, final=True)
            self.builder.close(slots, outcomes, turn.terminated.take(slots) | ~truncated, truncated)

    def end_fragment(self, table: Table) -> None:
        if len(slots := np.flatnonzero(table.games.acting.ravel() & self.builder.waiting)):
            self.builder.close(slots, table.games.view(slots, for_critic=True, final=True), False, False)

    def state(self) -> State:
        return self.builder.state()

    def load(self, state: State, restarted: Array) -> None:
        self.builder.load(state)
        self.builder.drop(restarted.repeat(self._agents))


class TeamLog:
    """A team's joint moves. One runs from a step in which any of its agents acts, to the next such or the game's end.

    Side s of env b is slot b * S + s.
    """

    def __init__(self, player: int, layout: TeamLayout, envs: int, shape: Shape) -> None:
        self._player, self._layout, self._members = player, layout, np.array(layout.sides)
        slots = envs * len(layout.sides)
        self.builder = TrajectoryBuilder(slots, replace(shape, seats=np.arange(slots), reward_shape=(layout.size,)))
        # Of each slot's agents: which have ended in this game, which acted in the team's last move, which have been
        # truncated since, and which of those would have acted next.
        self._flags = np.zeros((4, slots, layout.size), bool)
        self._ended, self._acted, self._truncated, self._next_up = self._flags

    def before_step(self, table: Table, policies: Team) -> None:
        own = self._by_slot(table.games.acting & table.learning & (table.players == self._player))
        self._moving = slots = np.flatnonzero(own.any(1))
        if len(slots):
            self._seen = self._view(table, slots)
            self._memory = np.hstack([table.memory_of(each, policies) for each in self._agent_slots(table, slots).T])
            self._acted[slots], self._truncated[slots], self._next_up[slots] = own[slots], False, False
            self._ended[slots] &= ~own[slots]

    def after_step(self, table: Table, moves: Sequence[Move], turn: Turn, rewards: Array) -> None:
        """The team is truncated if its game ends with one of its agents truncated, and otherwise terminated."""
        if len(slots := self._moving):
            actions, log_probs = self._joint_actions(table, moves, slots), np.zeros(len(slots), np.float32)
            self.builder.add(Move(self._player, 0, slots, self._seen, actions, log_probs, self._memory))
        self.builder.pay(self._by_slot(rewards))
        self._ended |= self._by_slot(turn.terminated | turn.truncated)
        self._truncated |= self._by_slot(turn.truncated & ~turn.terminated)
        self._next_up |= self._by_slot(turn.truncated & ~turn.terminated & table.games.next_up)
        is_over = turn.over.repeat(len(self._members))
        if len(slots := np.flatnonzero(is_over & self.builder.waiting)):
            truncated = np.asarray(self._truncated[slots].any(1))
            self.builder.close(slots, self._view(table, slots), ~truncated, truncated)
        self._flags[:, is_over] = False

    def end_fragment(self, table: Table) -> None:
        if len(slots := np.flatnonzero(self._by_slot(table.games.acting).any(1) & self.builder.waiting)):
            self.builder.close(slots, self._view(table, slots), False, False)

    def state(self) -> State:
        return self.builder.state() | {"flags": self._flags.copy()}

    def load(self, state: State, restarted: Array) -> None:
        self.builder.load(state)
        self.builder.drop(lost := restarted.repeat(len(self._members)))
        self._flags[:] = state["flags"] & ~lost[:, None]

    def _view(self, table: Table, slots: Array) -> Tree:
        """Gives the joint observations. An agent that is not present shows what it last saw, and has no mask."""
        games, (envs, sides) = table.games, np.divmod(slots, len(self._members))
        acting, (ended, acted, truncated, next_up) = self._by_slot(games.acting)[slots], self._flags[:, slots]
        present = acting | next_up
        # Where it would have been the other side's turn, the last movers stand in for the next.
        present |= truncated & acted & ~present.any(1, keepdims=True)
        left = ended & ~acting & ~truncated
        seen = {ACTING: acting, PRESENT: present, TRUNCATED: truncated, LEFT: left, RESPAWNED: ended & acting}
        for position, each in enumerate(self._agent_slots(table, slots).T):
            own = games.last_seen(each)
            if MASK in own:
                own[MASK][~present[:, position] | ~own[MASK].any(1)] = True
            seen |= {joint_name(position, name): values for name, values in own.items()}
        seen |= games.states(envs) | {SIDE: sides[:, None] > 0}
        return {leaf.name: seen[leaf.name] for leaf in self._layout.stored_spaces.leaves}

    def _joint_actions(self, table: Table, moves: Sequence[Move], slots: Array) -> Array:
        widths = [self._layout.spaces_at(position).columns for position in range(self._layout.size)]
        chosen = [(move.slots, move.actions.reshape(len(move.slots), -1)) for move in moves]
        actions = np.zeros((table.games.acting.size, max(*widths, *(own.shape[1] for _, own in chosen))), np.float32)
        for movers, own in chosen:
            actions[movers, : own.shape[1]] = own
        agent_slots = self._agent_slots(table, slots).T
        return np.hstack([actions[each, :width] for each, width in zip(agent_slots, widths, strict=True)])

    def _agent_slots(self, table: Table, slots: Array) -> Array:
        """Gives the games' own slots of these teams' agents, as [N, size]."""
        envs, sides = np.divmod(slots, len(self._members))
        agent_slots: Array = envs[:, None] * table.games.count + self._members[sides]
        return agent_slots

    def _by_slot(self, values: Array) -> Array:
        """Turns [B, A] into [B * S, size]."""
        return values[:, self._members].reshape(-1, self._layout.size)
