"""Which agents form a team, and what its joint steps hold. It can be sent to a worker, and needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TypeVar

from trouper.actions import Ranges
from trouper.networks.model_config import ModelConfig
from trouper.spaces import Leaf, Spaces

T = TypeVar("T")

ACTING, PRESENT, TRUNCATED, LEFT, RESPAWNED = FLAGS = "acting", "present", "truncated", "left", "respawned"
"""The leaves of a joint observation that have a flag for each agent.

An agent is truncated if that has happened since its team last moved. It is present if it acts now, or would but for
that. It has left once it has ended otherwise, or earlier. It has respawned if it acts now, just after an end.
"""

SIDE = "side"
"""The leaf that says which side of a league the team plays, where it can play either."""


@dataclass(frozen=True)
class TeamLayout:
    """Agents that learn together. They are numbered by their position in the team."""

    name: str
    sides: tuple[tuple[int, ...], ...]  # the env's agent at each position, for each side that the team plays
    played_by: tuple[str, ...]  # the policy at each position
    policies: dict[str, ModelConfig]
    central: ModelConfig  # of what mixers and critics see

    @property
    def size(self) -> int:
        return len(self.played_by)

    def spaces_at(self, position: int) -> Spaces:
        return self.policies[self.played_by[position]].spaces

    @cached_property
    def stored_spaces(self) -> Spaces:
        """Those of a joint step. Its action is the agents' actions end to end."""
        own = (
            leaf.changed(name=joint_name(position, leaf.name))
            for position in range(self.size)
            for leaf in self.spaces_at(position).leaves
        )
        leaves = (*own, *(flags_leaf(name, self.size) for name in FLAGS), *self.central.spaces.leaves)
        action = vector_action(self.action_columns[-1].stop)
        return Spaces(leaves=tuple({leaf.name: leaf for leaf in leaves}.values()), action=action)

    @cached_property
    def action_columns(self) -> list[slice]:
        """Where each agent's action is in a joint one."""
        return slices([self.spaces_at(position).columns for position in range(self.size)])

    def observations_at(self, position: int, joint: Mapping[str, T]) -> dict[str, T]:
        """Gives one agent's leaves of a joint observation, under their own names."""
        return {leaf.name: joint[joint_name(position, leaf.name)] for leaf in self.spaces_at(position).leaves}


def joint_name(position: int, leaf: str) -> str:
    return f"agent.{position}.{leaf}"


def flags_leaf(name: str, size: int) -> Leaf:
    return Leaf(name=name, path=(name,), kind="binary", shape=(size,), dtype="bool", critic_only=True)


def vector_action(size: int) -> Ranges:
    return Ranges(shape=(size,), dtype="float32", low=(-1.0,) * size, high=(1.0,) * size)


def slices(widths: list[int]) -> list[slice]:
    """Gives the places of parts of these widths, end to end."""
    return [slice(*edges) for edges in pairwise(accumulate(widths, initial=0))]
