"""Forming the teams of an algorithm that trains several agents together."""

from collections.abc import Sequence
from dataclasses import replace

from trouper.agents import STATE, Agents
from trouper.errors import JobError
from trouper.networks.inputs import route_leaf
from trouper.networks.settings import HeadSettings
from trouper.networks.team_layout import PRESENT, SIDE, TeamLayout, flags_leaf, joint_name, vector_action
from trouper.rollout.agent_spec import Role
from trouper.spaces import Spaces


def form_teams(agents: Agents, roles: Sequence[Role], sides: Sequence[int]) -> tuple[TeamLayout, ...]:
    """A team is a side's agents that learn. Two sides that are played by the same policies are one team."""
    by_side = [
        [(agent, role) for role in roles if role.learns for agent in role.agents if sides[agent] == side]
        for side in sorted(set(sides))
    ]
    played_by = [[role.name for _, role in members] for members in by_side]
    if played_by[0] == played_by[-1]:
        return (_team("team", agents, by_side),)
    if shared := sorted(set(played_by[0]) & set(played_by[1])):
        raise JobError(
            f"the league's sides are unlike teams, so the policy {shared[0]} can't learn in both; give each side its "
            "own, as in policies: {red: red_*, blue: blue_*}",
            ("policies",),
        )
    return tuple(_team(f"side-{side}", agents, [members]) for side, members in enumerate(by_side))


def _team(name: str, agents: Agents, by_side: list[list[tuple[int, Role]]]) -> TeamLayout:
    """Its critics see the env's state, or else its agents' observations."""
    members = by_side[0]
    policies = {role.name: role.model_config for _, role in members if role.model_config}
    first = next(iter(policies.values()))
    seen = agents.state or tuple(
        leaf.changed(name=joint_name(position, leaf.name))
        for position, (agent, _) in enumerate(members)
        for leaf in agents.spaces[agent].inputs
    )
    leaves = [route_leaf(leaf.changed(path=(STATE,)), first.network, critic_only=True) for leaf in seen]
    leaves.append(flags_leaf(PRESENT, len(members)))
    if agents.state and len(by_side) > 1:
        leaves.append(flags_leaf(SIDE, 1))
    action = vector_action(sum(agents.spaces[agent].action.size for agent, _ in members))
    head = HeadSettings("deterministic", action.size, from_replay=True)
    central = replace(first, spaces=Spaces(leaves=tuple(leaves), action=action), head=head)
    sides = tuple(tuple(agent for agent, _ in side) for side in by_side)
    return TeamLayout(name, sides, tuple(role.name for _, role in members), policies, central)
