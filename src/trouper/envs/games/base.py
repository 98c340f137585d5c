"""The one interface to a batch of multi-agent envs, whether their agents act together or in turns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trouper.agents import Agents
from trouper.arrays import Array, State, Tree
from trouper.envs.batch import SEED_LIMIT, BadValue, Rebuild
from trouper.envs.calls import EnvCall, PastCall, make_call
from trouper.envs.info_meter import InfoMeter
from trouper.spaces import MASK, Leaf

Actions = dict[int, Array]
"""For each kind of agent, the policies' actions [B * A, ...]. Only the rows of acting agents mean anything."""

_LARGEST_REWARD = float(np.finfo(np.float32).max)


class Turn(NamedTuple):
    """One step of every env. A reward belongs to the last action that its agent took."""

    rewards: Array  # [B, A], like the next two
    terminated: Array
    truncated: Array
    over: Array  # [B]


@dataclass(frozen=True)
class Hall:
    """What a batch of games is built with."""

    size: int
    agents: Agents
    central: bool  # whether a critic sees the state, or all of the agents' observations
    seeds: np.random.Generator
    meter: InfoMeter | None = None
    pays_at_once: bool = False  # whether a waiting agent gets a reward in the step that earns it, or at its next turn


class Games(ABC):
    """B envs of A agents. Agent a of env b is slot b * A + a.

    A step leaves the final observations in place, and the envs that are over then wait for `start`.
    """

    copies: Sequence[Any] = ()  # the envs as they were built, if their methods can be called

    def __init__(self, hall: Hall) -> None:
        self.size, self.agents, self.count = hall.size, hall.agents, len(hall.agents.names)
        self._central, self._seeds, self._meter = hall.central, hall.seeds, hall.meter
        self.acting = np.zeros((self.size, self.count), bool)
        self.next_up = np.ones_like(self.acting)  # of the agents that a step truncated, those that would act next
        self.counted = np.ones(self.size, bool)  # false where evaluation has no use for an env's steps
        self.quirks: dict[str, str] = {}  # those that it has met, each with a message
        self._observations = {
            kind: self._blank(self.agents.spaces[kind].leaves, self.acting.size) for kind in self.agents.kinds
        }
        self._states = self._blank(self.agents.state if hall.central else (), self.size)

    @abstractmethod
    def start(self, envs: Array) -> None:
        """Begins new episodes in the envs with these indices."""

    @abstractmethod
    def step(self, actions: Actions) -> Turn: ...

    @abstractmethod
    def snapshot(self) -> State:
        """Enough to rebuild these envs in another process. Later steps don't change it."""

    @abstractmethod
    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        """The `calls` are all that the envs had been given by then."""

    def why_inexact(self) -> str:
        """Gives the reason why a rebuild from a snapshot would be inexact, if that is known without trying one."""
        return ""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def render(self) -> tuple[Any, dict[str, Any]]:
        """What the first env's `render` gives, and its metadata."""

    def call(self, call: EnvCall) -> None:
        """Makes a callback's call on each env, between two steps."""
        for env in self.copies:
            make_call(env, call)

    def blank_actions(self) -> Actions:
        actions = {}
        for kind in self._observations:
            action = self.agents.spaces[kind].action
            columns = len(action.sizes) + action.size - sum(action.sizes)
            discrete = action.kind == "discrete"
            actions[kind] = (
                np.zeros(self.acting.size, np.int64) if discrete else np.zeros((self.acting.size, columns), np.float32)
            )
        return actions

    def view(self, slots: Array, for_critic: bool, final: bool = False) -> Tree:
        """Copies of what agents of one kind see. Raises `BadValue` for what must not be acted on or learned from."""
        kind = self.agents.kinds[slots[0] % self.count]
        spaces, seen = self.agents.spaces[kind], {n: v.take(slots, 0) for n, v in self._observations[kind].items()}
        fault = spaces.find_fault(seen)
        if not (fault or final) and MASK in seen and (stuck := spaces.stuck(seen[MASK])).any():
            fault = int(stuck.argmax()), "action_mask allows no action, but it is this agent's turn"
        if for_critic and self._central:
            envs = slots // self.count
            seen |= {name: values.take(envs, 0) for name, values in self._states.items()}
            for leaf in self.agents.state:
                fault = fault or leaf.find_fault(seen[leaf.name])
            for name, (agent, leaf) in () if self._states else self.agents.joined.items():
                seen[name] = self._observations[self.agents.kinds[agent]][leaf.name].take(envs * self.count + agent, 0)
        if fault:
            raise self._bad(slots[fault[0]], fault[1])
        return seen

    def last_seen(self, slots: Array) -> Tree:
        """Copies of what agents of one kind saw last, whether or not they act. Before they join, that is zeros."""
        kind = self.agents.kinds[slots[0] % self.count]
        seen = {name: values.take(slots, 0) for name, values in self._observations[kind].items()}
        for leaf in self.agents.spaces[kind].inputs:
            if leaf.kind != "category" and (fault := leaf.find_fault(seen[leaf.name])):
                raise self._bad(slots[fault[0]], fault[1])
        return seen

    def states(self, envs: Array) -> Tree:
        """Copies of these envs' states, or nothing if they have none."""
        states = {name: values.take(envs, 0) for name, values in self._states.items()}
        for leaf in self.agents.state:
            if fault := leaf.find_fault(states[leaf.name]):
                raise BadValue(int(envs[fault[0]]), f"state(): {fault[1]}")
        return states

    def check(self, turn: Turn) -> None:
        if not (finite := np.abs(turn.rewards) <= _LARGEST_REWARD).all():
            raise self._bad(finite.argmin(), f"reward is non-finite ({turn.rewards.flat[finite.argmin()]})")

    def _blank_turn(self) -> Turn:
        terminated, truncated = np.zeros((2, *self.acting.shape), bool)
        return Turn(np.zeros(self.acting.shape), terminated, truncated, np.zeros(self.size, bool))

    def _new_seed(self) -> int:
        return int(self._seeds.integers(SEED_LIMIT))

    def _bad(self, slot: Any, problem: str) -> BadValue:
        return BadValue(int(slot) // self.count, f"{self.agents.names[int(slot) % self.count]}'s {problem}")

    @staticmethod
    def _blank(leaves: Sequence[Leaf], rows: int) -> Tree:
        return {leaf.name: np.zeros((rows, *leaf.shape), leaf.numpy_dtype) for leaf in leaves}
