"""Resolving the job's `policies` and `league` against its env's agents."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from trouper.agents import MAIN, Agents, prefix
from trouper.algorithms.configs.teams import TeamConfig
from trouper.arrays import Tree
from trouper.envs.source import EnvSource
from trouper.errors import JobError, Key, RunError
from trouper.hints import suggest
from trouper.league.settings import FrozenSettings, PolicySettings
from trouper.networks.inputs import route
from trouper.networks.model_config import ModelConfig
from trouper.rollout.agent_spec import AgentSpec, Role, Scripted
from trouper.spaces import Spaces
from trouper.spec.draft import Draft
from trouper.spec.job import EvaluationSettings, Job, changed
from trouper.spec.job_code import code_of
from trouper.storage.checkpoints import SavedPolicy, SavedRole
from trouper.training.league_defaults import with_league_defaults
from trouper.training.resolving import model_config_for
from trouper.training.saved_runs import SavedRun, head_of
from trouper.training.teams import form_teams
from trouper.user_code import UserCode


@dataclass(frozen=True)
class PolicyMapping:
    """The mapping from an env's agents to the job's policies, once it has been resolved."""

    agent_spec: AgentSpec
    saved: dict[str, SavedRole]  # what a checkpoint says of each network
    frozen: Tree  # under their names in a version of the weights


def refuse_without_agents(job: Job) -> None:
    if isinstance(job.algorithm, TeamConfig):
        message = f"{job.algorithm.name} trains several agents, and {job.env.name} has one; use dqn, sac or td3"
        raise JobError(message, ("algorithm",))
    for key, given in (
        (("policies",), job.policies),
        (("league",), job.league),
        (("network", "central_critic"), job.network.central_critic),
    ):
        if given:
            raise JobError(
                f"{'.'.join(key)} is for an env with several agents, and {job.env.name} has one; remove it", key
            )


def cast(
    job: Job, source: EnvSource, folder: Path | None, trained: SavedPolicy | None, start: SavedPolicy | None
) -> tuple[Job, PolicyMapping]:
    """A run that has been `trained` holds its own frozen policies. `start` has the weights that it begins with."""
    agents = source.agents
    assert agents
    for key, given in ((("dataset",), job.dataset), (("replay", "hindsight"), job.replay and job.replay.hindsight)):
        if given:
            raise JobError(f"{'.'.join(key)} is for an env with one agent, and {job.env.name} has several", key)
    job = with_league_defaults(job, agents.spaces, start)
    if job.algorithm.prefers_central_critic and not start:
        job = job.model_copy(update={"network": job.network.defaulting(central_critic=True)})
    if job.env.source == "openspiel":  # Its tensors are mostly zeros and ones.
        job = job.model_copy(update={"normalize": job.normalize.defaulting(observations=False)})
    if "evaluation" not in job.model_fields_set and source.solver():
        is_deterministic = job.algorithm.head(agents.spaces[0].action).is_deterministic
        job = job.model_copy(update={"evaluation": EvaluationSettings(deterministic=is_deterministic)})
    policies, roles, saved, frozen = _complete(job, agents), [], {}, Tree()
    for name, policy in policies.items():
        members, model_config, text = tuple(map(agents.names.index, policy.agents)), None, None
        if policy.scripted:
            Scripted(policy.scripted, policy.kwargs, source.code)
        elif policy.frozen:
            settings, origin = _origin(name, policy, folder, trained)
            policies[name], text = policy.model_copy(update={"frozen": settings}), origin.job
            model_config = _frozen_model_config(
                name, origin, agents.spaces[members[0]], source.code, job.resources.kernels
            )
            frozen |= {prefix(MAIN, name) + key: array for key, array in origin.weights.unpack().items()}
        else:
            spaces = agents.with_central_critic(members[0]) if job.network.central_critic else agents.spaces[members[0]]
            spaces = route(spaces, job.network, _spaces_of(start, policy.agents[0]) if start else None)
            role = (trained.roles or {}).get(name) if trained else None
            model_config = model_config_for(job, spaces, source.code, role.head if role else None)
        greedy = bool(policy.frozen and policy.frozen.greedy)
        roles.append(Role(name, members, model_config, policy.learns, policy.scripted or "", policy.kwargs, greedy))
        if model_config:
            saved[name] = SavedRole(
                agents=policy.agents, spaces=model_config.spaces, frozen_job=text, head=model_config.head
            )
    job, sides = job.model_copy(update={"policies": policies}), (0,) * len(agents.names)
    if job.league:
        job, sides = _with_sides(job, agents)
    teams = form_teams(agents, roles, sides) if isinstance(job.algorithm, TeamConfig) else ()
    agent_spec = AgentSpec(agents, tuple(roles), job.network.central_critic, job.league, sides, teams)
    return job, PolicyMapping(agent_spec, saved, frozen)


def _spaces_of(saved: SavedPolicy, agent: str) -> Spaces:
    return next((role.spaces for role in (saved.roles or {}).values() if agent in role.agents), saved.spaces)


def _complete(job: Job, agents: Agents) -> dict[str, PolicySettings]:
    """Every agent under one policy, by its own name."""
    if isinstance(given := job.policies, str):
        given = (
            {_plain(name): PolicySettings(agents=(name,)) for name in agents.names}
            if given == "separate"
            else {_shared_name(agents.names): PolicySettings(agents=agents.names)}
        )
    policies, owners = {}, dict[str, str]()
    for name, policy in given.items():
        key = ("policies", name)
        members = _matching(policy.agents or (name,), agents, key)
        if clash := next((agent for agent in members if agent in owners), None):
            raise JobError(
                f"{clash} is under both policies.{owners[clash]} and policies.{name}; leave it out of one", key
            )
        kinds = {agents.kinds[agents.names.index(agent)]: agent for agent in members}
        if len(kinds) > 1 and not policy.scripted:
            first, second, *_ = kinds.values()
            raise JobError(
                f"{first} and {second} have different spaces, so they can't share a policy; give each its own", key
            )
        policies[name], owners = policy.model_copy(update={"agents": members}), owners | dict.fromkeys(members, name)
    for kind in dict.fromkeys(agents.kinds):
        if members := tuple(
            n for n, own in zip(agents.names, agents.kinds, strict=True) if own == kind and n not in owners
        ):
            names = (_shared_name(members), members[0]) if len(members) > 1 else members
            usable = (n for n in map(_plain, names) if n not in policies and (n in members or n not in agents.names))
            if (free := next(usable, None)) is None:
                raise JobError(
                    f"policies.{members[0]} has the name of an agent that it doesn't play; rename it",
                    ("policies", members[0]),
                )
            policies[free] = PolicySettings(agents=members)
    if not any(policy.learns for policy in policies.values()):
        raise JobError("every policy is frozen or scripted, so nothing would learn", ("policies",))
    return policies


def _shared_name(members: tuple[str, ...]) -> str:
    stems = {_stem(name) for name in members}
    return _plain(stems.pop()) or "shared" if len(stems) == 1 else "shared"


def _plain(name: str) -> str:
    """A slash parts the names of a version's arrays."""
    return name.replace("/", "-")


def _stem(agent: str) -> str:
    return re.sub(r"[-_ ]?\d+$", "", agent)


def _matching(patterns: tuple[str, ...], agents: Agents, key: Key) -> tuple[str, ...]:
    found = set[str]()
    for pattern in patterns:
        if not (
            matches := {pattern} & set(agents.names) or {name for name in agents.names if fnmatchcase(name, pattern)}
        ):
            hint = suggest(pattern, agents.names) or "."
            raise JobError(f"no agent is named {pattern!r}{hint} The env's are: {', '.join(agents.names[:20])}", key)
        found |= matches
    return tuple(name for name in agents.names if name in found)


def _origin(
    name: str, policy: PolicySettings, folder: Path | None, trained: SavedPolicy | None
) -> tuple[FrozenSettings, SavedPolicy]:
    wanted = policy.frozen
    assert wanted
    before = Draft.from_text(trained.job, "the checkpoint's job").job().policies if trained else {}
    if trained and isinstance(before, dict) and name in before and before[name].frozen == wanted:
        return wanted, trained.named(name)
    try:
        saved = (run := SavedRun.named_by(wanted, folder)).policy(wanted.checkpoint)
        chosen = saved.named(wanted.policy) if wanted.policy else saved.playing(policy.agents[0])
    except (JobError, RunError) as error:
        raise JobError(f"policies.{name}.frozen: {error}", ("policies", name, "frozen")) from None
    return wanted.model_copy(update={"run": run.name, "checkpoint": saved.env_steps}), chosen


def _frozen_model_config(name: str, origin: SavedPolicy, spaces: Spaces, code: UserCode, kernels: bool) -> ModelConfig:
    if not origin.spaces.can_act_in(spaces):
        raise JobError(
            f"policies.{name} was trained on other spaces than its agents have", ("policies", name, "frozen")
        )
    old = Draft.from_text(origin.job, f"the job of policies.{name}").job()
    try:
        code = code_of(old, ["network"]) if old.network.own_modules else code
    except JobError:
        message = f"a network of policies.{name} came from the program that trained it; define it here, or in a module"
        raise JobError(message, ("policies", name, "frozen")) from None
    return ModelConfig(origin.spaces, old.network, old.normalize, head_of(origin, old), code, kernels=kernels)


def _with_sides(job: Job, agents: Agents) -> tuple[Job, tuple[int, ...]]:
    assert job.league
    assert isinstance(job.policies, dict)
    if fixed := next((name for name, policy in job.policies.items() if not policy.learns), None):
        raise JobError(
            f"in a league every policy learns; to be scored against {fixed}, use `trouper league --against`",
            ("policies", fixed),
        )
    names, key = agents.names, ("league", "sides")
    if job.league.sides:
        sides = [_matching(side, agents, key) for side in job.league.sides]
    elif len(names) == 2:
        sides = [(name,) for name in names]
    else:
        sides = [tuple(name for name in names if _stem(name) == stem) for stem in dict.fromkeys(map(_stem, names))]
    if len(sides) != 2 or sorted(sides[0] + sides[1]) != sorted(names) or not all(sides):
        raise JobError(
            "a league needs two sides that hold each agent once; set league.sides to two lists of: "
            + ", ".join(names[:20]),
            key,
        )
    job = changed(job, "league", sides=tuple(sides))
    return job, tuple(int(name in sides[1]) for name in names)
