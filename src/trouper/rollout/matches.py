"""Scoring the policies of a job with several agents, and playing two sides against each other."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from trouper.agents import final_player
from trouper.arrays import Array, Tree
from trouper.envs.faults import failing_the_run
from trouper.envs.games.base import Hall
from trouper.envs.info_meter import InfoMeter
from trouper.envs.source import EVALUATION
from trouper.machine import use_one_thread
from trouper.networks.acting import ActingPolicy
from trouper.randomness import GlobalGenerators, stream
from trouper.rollout.agent_spec import AgentSpec, PolicyCache, Scripted, Team
from trouper.rollout.evaluation import Film, Score, Trial, frame_of, info_means
from trouper.rollout.setup import Setup
from trouper.rollout.table import Table
from trouper.weights import Weights


class Played(NamedTuple):
    returns: Array  # [episodes, agents]
    lengths: Array
    at_home: Array  # like `returns`: whether the first team played the agent
    unfinished: int
    info: dict[str, float]

    def mean_returns(self, agents: Array) -> Array:
        means: Array = (self.returns * agents).sum(1) / np.broadcast_to(agents, self.returns.shape).sum(1)
        return means

    @property
    def margins(self) -> Array:
        margins: Array = self.mean_returns(self.at_home) - self.mean_returns(~self.at_home)
        return margins


def play(agent_spec: AgentSpec, seed: int, trial: Trial, teams: Sequence[Team], film: Film | None = None) -> Played:
    """One team plays every agent. Two take a side each, and change sides from one episode to the next."""
    waves = math.ceil(trial.episodes / trial.most_envs)
    size, generator, step = math.ceil(trial.episodes / waves), stream(seed, trial.purpose, "actions"), 0
    meter, parts = InfoMeter(trial.info_keys), []
    hall = Hall(size, agent_spec.agents, False, stream(seed, trial.purpose, "episodes"), meter)
    with (
        failing_the_run(trial.source.settings.name, lambda: f"evaluation, step {step}", culprit="the evaluation"),
        GlobalGenerators(seed, trial.purpose).active(),
        closing(trial.source.open_games(hall, seed, EVALUATION)) as games,
    ):
        for wave in range(waves):
            table, envs = Table(games, agent_spec), np.arange(size)
            table.players[:] = (table.sides + (wave * size + envs)[:, None]) % len(teams)
            returns, lengths, step = np.zeros_like(table.returns), np.zeros(size), 0
            playing = games.counted = wave * size + envs < trial.episodes
            table.start(envs)
            while playing.any() and step < trial.max_length:
                if film:
                    film(*frame_of(games))
                step, turn = step + 1, table.play(teams, generator, trial.deterministic)[1]
                returns[playing], lengths[playing] = table.returns[playing], step
                playing &= ~turn.over
                if turn.over.any() and playing.any():
                    table.start(np.flatnonzero(turn.over))
            parts.append((returns, lengths, table.players == 0, playing))
    returns, lengths, at_home, playing = (
        np.concatenate(column)[: trial.episodes] for column in zip(*parts, strict=True)
    )
    return Played(returns, lengths, at_home, int(playing.sum()), info_means(meter, int(playing.sum())))


def scripted_team(agent_spec: AgentSpec, setup: Setup, name: str) -> Team:
    return dict.fromkeys(range(len(agent_spec.roles)), Scripted(name, {}, setup.model_config.code))


def evaluate_company(setup: Setup, trial: Trial, weights: Weights, film: Film | None = None) -> Score:
    """A league's main player meets the job's `evaluation.opponent`."""
    agent_spec = setup.agent_spec
    assert agent_spec
    main = PolicyCache(agent_spec, setup.model_config.code, weights).live(final_player(weights))
    use_one_thread()
    played = play(
        agent_spec,
        setup.seed,
        trial,
        [main, scripted_team(agent_spec, setup, trial.opponent)] if agent_spec.league else [main],
        film,
    )
    agents = np.arange(len(agent_spec.sides))
    returns = played.mean_returns(
        played.at_home & [agent_spec.roles[agent_spec.role_of(a)].learns for a in agents.tolist()]
    )
    details = played.info
    if agent_spec.league:
        details["win_rate"] = float((np.sign(played.margins) + 1).mean() / 2)
    elif len(agent_spec.roles) > 1:
        details |= {
            f"{r.name}/return": float(played.mean_returns(np.isin(agents, r.agents)).mean()) for r in agent_spec.roles
        }
    if (gain := _exploitability(agent_spec, main, trial.source.solver())) is not None:
        details["exploitability"] = gain
    return Score.of(returns, played.lengths, played.unfinished, details)


def _exploitability(agent_spec: AgentSpec, team: Team, solver: Callable[[Any], float | None] | None) -> float | None:
    """Only for networks without a memory, whose probabilities follow from an information state."""
    networks = {role: p for role, p in team.items() if isinstance(p, ActingPolicy) and not p.blank_memory(1).size}
    if solver is None or len(networks) < len(team):
        return None

    def probabilities(agent: int, observations: Tree) -> Array:
        policy, config = networks[role := agent_spec.role_of(agent)], agent_spec.roles[role].model_config
        scores = policy.step(observations, policy.blank_memory(len(observations["obs"])))[0]
        if agent_spec.roles[role].greedy or (config and config.head.is_deterministic):
            return np.eye(scores.shape[1])[policy.head().best(scores)]
        return policy.head().probabilities(scores)

    return solver(probabilities)
