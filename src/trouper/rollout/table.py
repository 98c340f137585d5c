"""Playing a batch of games: who sits where, what each remembers, and how each episode stands."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trouper.arrays import Array, State, Tree
from trouper.envs.games.base import Games, Turn
from trouper.networks.acting import ActingPolicy
from trouper.rollout.agent_spec import AgentSpec, Scripted, Team


class Move(NamedTuple):
    """What one policy did in one step, for the slots that learn."""

    player: int
    role: int
    slots: Array
    observations: Tree
    actions: Array
    log_probs: Array
    memory: Array  # before the step


class Table:
    """Each policy acts once a step, for all of its agents in all of the envs."""

    def __init__(self, games: Games, agent_spec: AgentSpec, epsilon_power: float = 1.0) -> None:
        self.games, self._agent_spec, self._epsilon_power = games, agent_spec, epsilon_power
        self.sides = np.array(agent_spec.sides)
        self.roles = np.tile([agent_spec.role_of(agent) for agent in range(games.count)], games.size)  # by slot
        self.players = np.zeros(games.acting.shape, np.int64)  # each an index into `play`'s teams
        self.learning = np.zeros(games.acting.shape, bool)
        self.returns, self.lengths = np.zeros(games.acting.shape), np.zeros(games.size, np.int64)
        self._memories: dict[str, Array] = {}  # by width
        self._kinds = np.tile(games.agents.kinds, games.size)

    def play(
        self, teams: Sequence[Team], generator: np.random.Generator, deterministic: bool = False
    ) -> tuple[list[Move], Turn]:
        games, moves = self.games, []
        actions, acting = games.blank_actions(), np.flatnonzero(games.acting)
        # A script may play agents of several kinds.
        keys = (
            self.players.take(acting) * len(self._agent_spec.roles) + self.roles[acting]
        ) * games.count + self._kinds[acting]
        for key in np.flatnonzero(np.bincount(keys)).tolist():
            slots, kind = acting[keys == key], key % games.count
            player, role = divmod(key // games.count, len(self._agent_spec.roles))
            policy, learns = teams[player][role], self.learning.take(slots)
            seen = games.view(slots, for_critic=self._agent_spec.central and bool(learns.any()))
            if isinstance(policy, Scripted):
                names = [games.agents.names[agent] for agent in (slots % games.count).tolist()]
                actions[kind][slots] = policy.act(games.agents.spaces[kind], seen, names, generator)
                continue
            is_trained = self._agent_spec.roles[role].learns  # A frozen policy is part of the task.
            memories, head = self._memories_for(policy), policy.head(self._epsilon_power if is_trained else 1.0)
            where = slice(None) if len(slots) == games.acting.size else slots  # A slice is far quicker to assign to.
            scores, memories[where] = policy.step(seen, before := memories.take(slots, 0))
            greedy = deterministic if is_trained else self._agent_spec.roles[role].greedy
            chosen = head.best(scores) if greedy else head.sample(scores, head.noise(generator, len(slots)))
            actions[kind][where] = chosen
            if learns.any():
                rows = slice(None) if learns.all() else learns
                own = {name: values[rows] for name, values in seen.items()}
                moves.append(
                    Move(
                        player,
                        role,
                        slots[rows],
                        own,
                        chosen[rows],
                        head.log_probs(scores[rows], chosen[rows]),
                        before[rows],
                    )
                )
        games.check(turn := games.step(actions))
        self.returns += turn.rewards
        self.lengths += 1
        self._forget(turn.terminated | turn.truncated | turn.over[:, None])
        return moves, turn

    def memory_of(self, slots: Array, policies: Team) -> Array:
        """Gives the hidden states of slots that one of these policies plays."""
        policy = policies[self.roles[slots[0]]]
        assert isinstance(policy, ActingPolicy)
        return self._memories_for(policy).take(slots, 0)

    def margins(self, envs: Array) -> Array:
        """The first side's mean return, minus the second's."""
        first, second = (self.returns[envs][:, self.sides == side].mean(1) for side in (0, 1))
        margins: Array = first - second
        return margins

    def clear(self, envs: Array) -> None:
        self.returns[envs] = self.lengths[envs] = 0
        self._forget(np.isin(np.arange(self.games.size), envs).repeat(self.games.count))

    def start(self, envs: Array) -> None:
        self.returns[envs] = self.lengths[envs] = 0
        self.games.start(envs)

    def state(self) -> State:
        arrays = {name: getattr(self, name).copy() for name in _SAVED}
        return {**arrays, "memories": {width: memory.copy() for width, memory in self._memories.items()}}

    def load(self, state: State) -> None:
        for name in _SAVED:
            setattr(self, name, np.array(state[name]))
        self._memories = {width: np.array(memory) for width, memory in state["memories"].items()}

    def _memories_for(self, policy: ActingPolicy) -> Array:
        if (width := str(policy.blank_memory(0).shape[1])) not in self._memories:
            self._memories[width] = policy.blank_memory(self.games.acting.size)
        return self._memories[width]

    def _forget(self, slots: Array) -> None:
        for memory in self._memories.values():
            if memory.size:
                memory[slots.ravel()] = 0


_SAVED = ("players", "learning", "returns", "lengths")
