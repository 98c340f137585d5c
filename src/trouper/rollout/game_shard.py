"""A shard of envs with several agents. It gives a fragment for each policy or team that learns."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from trouper.arrays import Array, State
from trouper.envs.calls import EnvCall
from trouper.envs.faults import blaming_a_shard
from trouper.envs.games.base import Games, Hall
from trouper.envs.info_meter import InfoMeter
from trouper.envs.quirks import refuse_unforeseen
from trouper.experience import Episodes, Fragment, Play, Results, Totals, add_totals
from trouper.league.league import learning_players
from trouper.league.lineup import is_snapshot
from trouper.networks.team_layout import TeamLayout
from trouper.randomness import GlobalGenerators, stream
from trouper.rollout import opening
from trouper.rollout.agent_spec import PolicyCache, Role, Team
from trouper.rollout.move_logs import MoveLog, PolicyLog, TeamLog
from trouper.rollout.setup import Setup, ShardPlan
from trouper.rollout.table import Table
from trouper.rollout.trajectory_builder import Shape
from trouper.weights import Weights


class GameShard:
    """In a league, a game's players are drawn as it starts. The home player learns, and changes sides each game."""

    def __init__(self, setup: Setup, plan: ShardPlan, snapshot: State | None = None) -> None:
        assert setup.agent_spec
        self._seed, self._agent_spec, self._plan = setup.seed, (agent_spec := setup.agent_spec), plan
        self._globals = GlobalGenerators(setup.seed, "shard", plan.index)
        self._meter = InfoMeter(plan.info_keys)
        self._step: int = snapshot["step"] if snapshot else 0
        self._names = learning_players(agent_spec.league)  # of the table's players; any snapshots in play come after
        self._held: dict[str, Weights] = {}  # those snapshots, which the pool may have dropped by now
        self._home_sides = np.arange(plan.envs) % 2 if agent_spec.league else np.zeros(plan.envs, np.int64)
        self._logs = {owner: self._new_log(owner[0], own) for owner, own in agent_spec.trained.items()}
        self.inexact = ""
        with self._blame():
            if snapshot is None:
                games = opening.started(self._open, lambda games: games.start(np.arange(plan.envs)), self._globals)
                self._table = Table(games, agent_spec, plan.epsilon_power)
            else:
                self._restore(snapshot)
        self._first_globals = self._globals.state()
        self._learns = np.array([agent_spec.roles[role].learns for role in self._table.roles[: len(agent_spec.sides)]])

    @property
    def fragments(self) -> int:
        return self._step // self._plan.length

    def collect(self, policy_cache: PolicyCache) -> Play:
        started, table, number = time.perf_counter(), self._table, self.fragments
        generator, clip = stream(self._seed, "actions", self._plan.index, number), self._plan.reward_clip
        self._episodes, self._results, self._totals = list[Episodes](), list[tuple[Array, Array, Array]](), Totals()
        with self._blame(), self._globals.active():
            self._policy_cache, self._teams = policy_cache, [self._team(policy_cache, name) for name in self._names]
            if not self._step:
                self._seat(np.arange(self._plan.envs), generator)
            for t in range(self._plan.length):
                self._step += 1
                for log in self._logs.values():
                    log.before_step(table, self._teams[0])
                moves, turn = table.play(self._teams, generator)
                rewards = turn.rewards.clip(-clip, clip) if clip else turn.rewards
                for log in self._logs.values():
                    log.after_step(table, moves, turn, rewards)
                if len(over := np.flatnonzero(turn.over)):
                    self._count(over, t)
                    self._seat(over, generator)
                    table.start(over)
            for log in self._logs.values():
                log.end_fragment(table)
            refuse_unforeseen(table.games.quirks, self._plan.source.known_quirks)
        results = self._take_results()
        self._release_snapshots()
        episodes, fragments = Episodes.latest(self._episodes), {}
        for owner, log in self._logs.items():
            if arrays := log.builder.take():
                empty = Episodes.latest([])
                fragments[owner] = Fragment(
                    self._plan.index, number, policy_cache.version, episodes=empty, info={}, seconds=0, **arrays
                )
        add_totals(self._totals, self._meter.take())
        steps, seconds = self._plan.length * self._plan.envs, time.perf_counter() - started
        return Play(self._plan.index, policy_cache.version, steps, fragments, results, episodes, self._totals, seconds)

    @property
    def copies(self) -> Sequence[Any]:
        return self._table.games.copies

    def call(self, call: EnvCall) -> None:
        with self._blame(), self._globals.active():
            self._table.games.call(call)

    def snapshot(self) -> State:
        return {
            "step": self._step,
            "games": self._table.games.snapshot(),
            "table": self._table.state(),
            "ledgers": [log.state() for log in self._logs.values()],
            "names": list(self._names),
            "held": {name: {"layout": weights.layout, "data": weights.data} for name, weights in self._held.items()},
            "home_sides": self._home_sides.copy(),
            "globals": self._globals.state(),
        }

    def why_inexact(self) -> str:
        games = self._table.games
        return opening.global_draws(self._plan.source, self._first_globals, self._globals) or games.why_inexact()

    def close(self) -> None:
        self._table.games.close()

    def _new_log(self, player: str, trained: Role | TeamLayout) -> MoveLog:
        plan, number, agents = self._plan, self._names.index(player), len(self._agent_spec.agents.names)
        shape = Shape(plan.length, plan.least_columns, plan.return_gamma)
        if isinstance(trained, TeamLayout):
            return TeamLog(number, trained, plan.envs, shape)
        if plan.has_replay:
            shape = replace(shape, seats=(agents * np.arange(plan.envs)[:, None] + sorted(trained.agents)).ravel())
        role = self._agent_spec.role_of(trained.agents[0])
        return PolicyLog(number, role, plan.envs, agents, shape)

    def _seat(self, envs: Array, generator: np.random.Generator) -> None:
        table, lineup = self._table, self._policy_cache.lineup
        if lineup is None:
            table.learning[envs] = self._learns
            return
        homes, aways, chances = zip(*lineup.matches, strict=True)
        drawn = np.searchsorted(totals := np.cumsum(chances), generator.random(len(envs)) * totals[-1], side="right")
        home, away = (np.array([self._admit(name) for name in names])[drawn, None] for names in (homes, aways))
        self._home_sides[envs] ^= 1
        at_home = table.sides == self._home_sides[envs, None]
        table.players[envs], table.learning[envs] = np.where(at_home, home, away), at_home | (home == away)

    def _admit(self, name: str) -> int:
        if name not in self._names:
            self._names.append(name)
            self._held[name] = self._policy_cache.weights_of(name)
            self._teams.append(self._team(self._policy_cache, name))
        return self._names.index(name)

    def _team(self, policy_cache: PolicyCache, name: str) -> Team:
        return policy_cache.snapshot(name, self._held[name]) if is_snapshot(name) else policy_cache.live(name)

    def _release_snapshots(self) -> None:
        playing = set(np.unique(self._table.players).tolist())
        kept = [index for index, name in enumerate(self._names) if index in playing or not is_snapshot(name)]
        self._table.players = np.searchsorted(kept, self._table.players)
        self._names = [self._names[index] for index in kept]
        self._held = {name: weights for name, weights in self._held.items() if name in self._names}

    def _count(self, envs: Array, t: int) -> None:
        """An episode's return is the learning agents' mean. In a league, only the main player's games count."""
        table, returns = self._table, self._table.returns[envs]
        at_home = table.sides == self._home_sides[envs, None]
        home, away = (table.players[envs, side.argmax(1)] for side in (at_home, ~at_home))
        counted = (at_home & self._learns)[home == 0]
        means = (returns[home == 0] * counted).sum(1) / counted.sum(1)
        self._episodes.append(Episodes(np.full(len(means), t), means, table.lengths[envs][home == 0]))
        if self._agent_spec.league:
            self._results.append((home, away, table.margins(envs) * (1 - 2 * self._home_sides[envs])))
        elif len(self._agent_spec.roles) > 1:
            by_role = {f"{role.name}/return": returns[:, role.agents].mean(1).sum() for role in self._agent_spec.roles}
            add_totals(self._totals, {name: [float(total), len(envs)] for name, total in by_role.items()})

    def _take_results(self) -> list[Results]:
        if not self._results:
            return []
        homes, aways, margins = map(np.concatenate, zip(*self._results, strict=True))
        pairs = np.unique(keys := homes * len(self._names) + aways).tolist()
        names = self._names
        return [Results(names[pair // len(names)], names[pair % len(names)], margins[keys == pair]) for pair in pairs]

    def _open(self) -> Games:
        plan, agent_spec, seeds = self._plan, self._agent_spec, stream(self._seed, "episodes", self._plan.index)
        has_teams = bool(agent_spec.teams)
        hall = Hall(plan.envs, agent_spec.agents, agent_spec.central or has_teams, seeds, self._meter, has_teams)
        return plan.source.open_games(hall, self._seed, plan.index)

    def _restore(self, snapshot: State) -> None:
        games, rebuild = opening.rebuilt(
            self._open,
            snapshot["games"],
            self._globals,
            snapshot["globals"],
            self._plan.source,
            self._plan.past_calls(self._step),
        )
        self._table = Table(games, self._agent_spec, self._plan.epsilon_power)
        self._table.load(snapshot["table"])
        self._table.clear(np.flatnonzero(rebuild.restarted))
        for log, state in zip(self._logs.values(), snapshot["ledgers"], strict=True):
            log.load(state, rebuild.restarted)
        self._names, self._home_sides = list(snapshot["names"]), np.array(snapshot["home_sides"])
        self._held = {name: Weights(0, saved["layout"], saved["data"]) for name, saved in snapshot["held"].items()}
        self.inexact = rebuild.reason

    def _blame(self) -> AbstractContextManager[None]:
        return blaming_a_shard(self._plan.source.settings.name, self._seed, self._plan.index, lambda: self._step)
