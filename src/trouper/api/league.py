"""A league's standings, and tournaments between runs and scripts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from trouper.api.trained import model_config_of
from trouper.errors import JobError
from trouper.league.lineup import is_snapshot
from trouper.league.payoff import Payoff, bradley_terry, win_rates
from trouper.league.settings import SCRIPTS
from trouper.machine import one_thread
from trouper.networks.policies import acting_policy
from trouper.rollout.agent_spec import AgentSpec, Scripted, Team
from trouper.rollout.matches import play
from trouper.spec.job import EvaluationSettings
from trouper.training.plan import scoring_plan
from trouper.training.saved_runs import RunLike, SavedRun, is_on_the_hub
from trouper.user_code import UserCode

Standings = dict[str, Any]
"""`players`, each with its `name`, `kind`, `rating`, `rating_error` and `games`, and `payoff`, their win rates.

A pair that has not played has None there.
"""


def standings(run: RunLike, checkpoint: str | None = None) -> Standings:
    checkpoints = SavedRun.open(run).folder.checkpoints
    saved = checkpoints.policy(checkpoint)
    if not (league := checkpoints.state(saved.env_steps)["learner"].get("league")):
        raise JobError(f"{run} was not trained with a `league` section, so it has no players")
    names, table = league["payoff"]["names"], league["standings"]
    kinds = ["snapshot" if is_snapshot(name) else name.rstrip("-0123456789") for name in names]
    games = [league["totals"].get(name, 0) for name in names]
    payoff = Payoff("auto")
    payoff.load(league["payoff"])
    rates = table["win_rates"].astype(object)
    rates[(payoff.games == 0) & ~np.eye(len(names), dtype=bool)] = None
    return {"env_steps": saved.env_steps} | _table(names, kinds, games, rates, table["ratings"], table["errors"])


def tournament(
    run: RunLike,
    others: Sequence[str],
    games: int,
    deterministic: bool,
    checkpoint: str | None = None,
    trust_code: bool = False,
) -> Standings:
    """Every pair plays `games` of the first run's env, over both sides. The `others` are run folders or scripts."""
    saved = (first := SavedRun.open(run, trust_code)).policy(checkpoint)
    first.require_consent(saved, job := first.draft(saved).job())
    if not job.league:
        raise JobError(f"{run} was not trained with a `league` section, so its env has no sides; name such a run first")
    plan = scoring_plan(job, saved)
    assert plan.policy_mapping
    # A role for each agent, since each entrant may share its policies in its own way.
    base = plan.policy_mapping.agent_spec
    agent_spec = replace(
        base, roles=tuple(replace(base.roles[base.role_of(a)], agents=(a,)) for a in range(len(base.sides)))
    )
    names, code = [os.fspath(run), *others], UserCode([*job.module_paths, os.getcwd()])
    teams = [
        _entrant(name, agent_spec, code, checkpoint if i == 0 else None, trust_code) for i, name in enumerate(names)
    ]
    trial = plan.trial(EvaluationSettings(episodes=games, deterministic=deterministic), "tournament")
    rates, returns = np.full((len(names),) * 2, 0.5), np.zeros((len(names),) * 2)
    with one_thread():
        pairs = combinations(range(len(names)), 2)
        matches = {(i, j): play(agent_spec, job.seed, trial, [teams[i], teams[j]]) for i, j in pairs}
    found = win_rates([played.margins for played in matches.values()], job.league.score)
    for ((i, j), played), rate in zip(matches.items(), found, strict=True):
        rates[i, j], rates[j, i] = rate, 1 - rate
        returns[i, j], returns[j, i] = (played.mean_returns(own).mean() for own in (played.at_home, ~played.at_home))
    kinds = ["script" if isinstance(team[0], Scripted) else "run" for team in teams]
    ratings = bradley_terry(rates, games * (1 - np.eye(len(names))))
    return _table(names, kinds, [games * len(others)] * len(names), rates, *ratings) | {"returns": returns.tolist()}


def _entrant(name: str, agent_spec: AgentSpec, code: UserCode, checkpoint: str | None, trust_code: bool) -> Team:
    agents = agent_spec.agents
    if not (os.path.isdir(name) or is_on_the_hub(name)) and (name in SCRIPTS or ":" in name):
        return dict.fromkeys(range(len(agents.names)), Scripted(name, {}, code))
    saved, team = SavedRun.open(name, trust_code).policy(checkpoint), Team()
    for index, (agent, spaces) in enumerate(zip(agents.names, agents.spaces, strict=True)):
        own = saved.playing(agent)
        if not own.spaces.can_act_in(spaces):
            raise JobError(f"{name} was trained on other spaces than {agent} has")
        team[index] = acting_policy(model_config_of(own), own.weights)
    return team


def _table(
    names: Sequence[str], kinds: Sequence[str], games: Sequence[int], rates: Any, ratings: Any, errors: Any
) -> Standings:
    columns = zip(names, kinds, ratings.tolist(), errors.tolist(), games, strict=True)
    keys = ("name", "kind", "rating", "rating_error", "games")
    return {"players": [dict(zip(keys, row, strict=True)) for row in columns], "payoff": rates.tolist()}
