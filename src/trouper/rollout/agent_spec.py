"""Which policy plays each agent, and the networks and scripts that act for them."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trouper.agents import Agents, prefix
from trouper.arrays import Array, Tree
from trouper.devices.settings import DeviceSettings
from trouper.experience import Owner
from trouper.league.league import learning_players
from trouper.league.lineup import KEY, Lineup
from trouper.league.settings import SCRIPTS, LeagueSettings
from trouper.networks.acting import ActingPolicy
from trouper.networks.model_config import ModelConfig
from trouper.networks.policies import acting_policy
from trouper.networks.team_layout import TeamLayout
from trouper.spaces import MASK, Mismatch, Spaces, random_actions
from trouper.user_code import UserCode
from trouper.weights import Weights

_CACHED_SNAPSHOTS = 32


@dataclass(frozen=True)
class Role:
    """One of the job's policies. A scripted one has no model_config."""

    name: str
    agents: tuple[int, ...]
    model_config: ModelConfig | None
    learns: bool
    script: str = ""
    kwargs: dict[str, Any] = field(default_factory=dict)
    greedy: bool = False  # for a frozen one


@dataclass(frozen=True)
class AgentSpec:
    """The agents of a multi-agent env, and the policy that plays each."""

    agents: Agents
    roles: tuple[Role, ...]
    central: bool
    league: LeagueSettings | None
    sides: tuple[int, ...]  # of each agent: 0 or 1 in a league, and otherwise 0
    teams: tuple[TeamLayout, ...] = ()  # if the algorithm trains teams, and not each policy on its own

    @property
    def trained(self) -> dict[Owner, Role | TeamLayout]:
        """What each of the run's copies of its algorithm trains."""
        each = self.teams or [role for role in self.roles if role.learns]
        return {(player, own.name): own for player in learning_players(self.league) for own in each}

    def role_of(self, agent: int) -> int:
        return next(index for index, role in enumerate(self.roles) if agent in role.agents)


class Scripted:
    """Calls a function for each observation. It is also given `mask`, `agent` and `rng`, if it names them."""

    def __init__(self, name: str, kwargs: dict[str, Any], code: UserCode) -> None:
        self._name, self._kwargs, target = name, code.arguments(kwargs), SCRIPTS.get(name, name)
        self._function: Callable[..., Any] | None = code.find(target, ("policies",)) if target else None
        self._wants = (
            {"mask", "agent", "rng"} & set(inspect.signature(self._function).parameters) if self._function else set()
        )

    def act(self, spaces: Spaces, observations: Tree, agents: list[str], generator: np.random.Generator) -> Array:
        if not self._function:
            return random_actions(spaces, observations, generator)
        rows, masks = [], observations.get(MASK)
        for row, agent in enumerate(agents):
            offered = {"mask": None if masks is None else masks[row], "agent": agent, "rng": generator}
            wanted = {key: offered[key] for key in self._wants}
            try:
                given = self._function(spaces.nested(observations, row), **wanted, **self._kwargs)
            except Exception as error:
                error.add_note(f"This was in the script {self._name}, which plays {agent}.")
                raise
            try:
                rows.append(columns := spaces.action_from_env(given))
            except (TypeError, ValueError, LookupError):
                raise Mismatch(
                    f"{self._name} gave {given!r:.60} for {agent}, which is outside its action space"
                ) from None
            options = np.cumsum((0, *spaces.action.sizes))[:-1] + columns[: len(spaces.action.sizes)].astype(int)
            if masks is not None and not masks[row][options].all():
                raise Mismatch(f"{self._name} gave {given!r:.60} for {agent}, which its action_mask forbids")
        return np.array(rows)[:, 0].astype(np.int64) if spaces.action.kind == "discrete" else np.array(rows)


Team = dict[int, ActingPolicy | Scripted]
"""A player's policies, by role."""


class PolicyCache:
    """An actor's networks: those of one version of the weights, and of the snapshots that were last asked for."""

    def __init__(
        self, agent_spec: AgentSpec, code: UserCode, weights: Weights, device: DeviceSettings | None = None
    ) -> None:
        self._device = device if device and device.name == "cuda" else None  # On a CPU, NumPy is quicker than torch.
        self._agent_spec, self._live, self._snapshots = agent_spec, dict[str, Team](), OrderedDict[str, Team]()
        self._scripts: Team = {
            i: Scripted(r.script, r.kwargs, code) for i, r in enumerate(agent_spec.roles) if r.script
        }
        self.load(weights)

    def load(self, weights: Weights) -> None:
        self.version, self._weights = weights.version, weights
        self.lineup = Lineup.read(weights.array(KEY)) if self._agent_spec.league else None
        for player, team in self._live.items():
            for role, policy in team.items():
                if isinstance(policy, ActingPolicy) and self._agent_spec.roles[role].learns:
                    policy.load(weights.part(prefix(player, self._agent_spec.roles[role].name)))

    def perturb(self, generator: np.random.Generator) -> None:
        """Draws new weights for the noisy layers of the policies that learn."""
        for player in learning_players(self._agent_spec.league):
            for role, policy in self.live(player).items():
                if isinstance(policy, ActingPolicy) and self._agent_spec.roles[role].learns:
                    policy.perturb(generator)

    def live(self, player: str) -> Team:
        if player not in self._live:
            self._live[player] = self._team(self.weights_of(player))
        return self._live[player]

    def weights_of(self, player: str) -> Weights:
        return self._weights.part(prefix(player))

    def snapshot(self, name: str, weights: Weights) -> Team:
        self._snapshots[name] = self._snapshots.pop(name) if name in self._snapshots else self._team(weights)
        if len(self._snapshots) > _CACHED_SNAPSHOTS:
            self._snapshots.popitem(last=False)
        return self._snapshots[name]

    def _team(self, weights: Weights) -> Team:
        roles = enumerate(self._agent_spec.roles)
        return self._scripts | {
            i: acting_policy(r.model_config, weights.part(f"{r.name}/"), self._device)
            for i, r in roles
            if r.model_config
        }
