"""A league's players, its pool of snapshots, and when each exploiter is snapshotted and reset."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trouper.agents import MAIN
from trouper.arrays import State
from trouper.experience import Results
from trouper.league.lineup import Lineup, is_snapshot
from trouper.league.matchmaking import BEATS, LEAGUE_EXPLOITER, MAIN_EXPLOITER, odds
from trouper.league.payoff import Payoff
from trouper.league.settings import LeagueSettings
from trouper.randomness import stream

_LEAGUE_EXPLOITER_RESETS = 0.25
_ENOUGH_GAMES = 20  # after the decay, for a win rate to be believed


class Changes(NamedTuple):
    """Take the snapshots first."""

    snapshots: dict[str, str]  # each new one's player
    resets: list[str]


def learning_players(settings: LeagueSettings | None) -> list[str]:
    kinds = (
        ((MAIN_EXPLOITER, settings.main_exploiters), (LEAGUE_EXPLOITER, settings.league_exploiters)) if settings else ()
    )
    return [MAIN, *(f"{kind}-{i}" for kind, count in kinds for i in range(count))]


class League:
    """It follows from the games' results and the step count alone, so every learner of a team has the same one.

    A player meets only a few opponents at a time, drawn by their odds, so a shard's work doesn't grow with the pool.
    They are drawn again once it has finished a game for each of its envs.
    """

    def __init__(self, settings: LeagueSettings, seed: int, envs: int) -> None:
        self._settings, self._seed, self._envs = settings, seed, envs
        self.players, self.payoff = learning_players(settings), Payoff(settings.score)
        others = len(self.players) - 1
        main = settings.main_share if others else 1.0
        self._shares = {MAIN: main} | dict.fromkeys(self.players[1:], (1 - main) / max(1, others))
        for name in self.players:
            self.payoff.add_player(name)
        self._last_snapshots = dict.fromkeys(self.players, 0)
        self._finished, self._totals = Counter[str](), Counter[str]()  # games: since its draw; of all time
        self._opponents: dict[str, dict[str, float]] = {}

    @property
    def pool(self) -> list[str]:
        """Oldest first."""
        return [name for name in self.payoff.names if is_snapshot(name)]

    @property
    def lineup(self) -> Lineup:
        matches = [
            (home, away, self._shares[home] * chance)
            for home, own in self._opponents.items()
            for away, chance in own.items()
        ]
        return Lineup(sorted(matches), self.pool)

    def advance(self, results: Iterable[Results], env_steps: int) -> Changes:
        """Call it once before the first round too."""
        generator, changes = stream(self._seed, "league", env_steps), Changes({}, [])
        for home, away, margins in results:
            self.payoff.record(home, away, margins)
            self._finished[home] += len(margins)
            self._totals.update({home: len(margins), away: len(margins)})
        for player in [player for player in self.players if self._is_due(player, env_steps)]:
            changes.snapshots[name := f"{player}@{env_steps}"] = player
            self.payoff.add_player(name)
            self._last_snapshots[player] = env_steps
            chance = 1 if player.startswith(MAIN_EXPLOITER) else _LEAGUE_EXPLOITER_RESETS * (player != MAIN)
            if generator.random() < chance:
                changes.resets.append(player)
                self.payoff.forget(player)
        while len(self.pool) > self._settings.pool_size:
            self.payoff.remove_player(dropped := _most_crowded(self.pool))
            del self._totals[dropped]
        for player in self.players:
            own = self._opponents.get(player)
            if (
                not own
                or self._finished[player] >= self._envs * self._shares[player]
                or own.keys() - set(self.payoff.names)
            ):
                self._opponents[player], self._finished[player] = self._draw(player, generator), 0
        return changes

    def metrics(self) -> dict[str, float]:
        rates = self.payoff.against(MAIN, self.payoff.played_by(MAIN, self.pool))
        played = {"league/win_rate": rates.mean(), "league/worst_win_rate": rates.min()} if len(rates) else {}
        return {"league/snapshots": len(self.pool), **played}

    def headline_ratings(self) -> dict[str, float]:
        """Of the players that learn, and of three snapshots, under names that stay the same."""
        ratings, pool = dict(zip(self.payoff.names, self.payoff.ratings()[0].tolist(), strict=True)), self.pool
        picks = {"oldest": pool[0], "newest": pool[-1], "best": max(pool, key=ratings.__getitem__)}
        return {name: ratings[name] for name in self.players} | {f"{k}-snapshot": ratings[v] for k, v in picks.items()}

    def state(self) -> State:
        ratings, errors = self.payoff.ratings()
        return {
            "payoff": self.payoff.state(),
            "last_snapshots": dict(self._last_snapshots),
            "finished": dict(self._finished),
            "totals": dict(self._totals),
            "opponents": dict(self._opponents),
            "standings": {"win_rates": self.payoff.win_rates, "ratings": ratings, "errors": errors},
        }

    def load(self, state: State) -> None:
        self.payoff.load(state["payoff"])
        self._last_snapshots, self._opponents = dict(state["last_snapshots"]), dict(state["opponents"])
        self._finished, self._totals = Counter(state["finished"]), Counter(state["totals"])

    def _is_due(self, player: str, env_steps: int) -> bool:
        settings, waited = self._settings, env_steps - self._last_snapshots[player]
        if player == MAIN or waited < settings.snapshot_every_steps:
            return waited >= settings.snapshot_every_steps or (player == MAIN and not self.pool)
        targets, names = [MAIN] if player.startswith(MAIN_EXPLOITER) else self.pool, self.payoff.names
        games = self.payoff.games[names.index(player), [names.index(name) for name in targets]]
        has_won = games.mean() >= _ENOUGH_GAMES and self.payoff.against(player, targets).min() >= BEATS
        return bool(has_won or waited >= settings.exploiter_timeout_steps)

    def _draw(self, player: str, generator: np.random.Generator) -> dict[str, float]:
        """The main player keeps its odds as an opponent. The snapshots' go to a few of them, in equal parts."""
        chances = odds(self.payoff, player, self.pool, self._settings)
        drawn, count = {MAIN: live} if (live := chances.pop(MAIN, 0)) else {}, self._settings.opponents
        if (rest := sum(chances.values())) > 0:
            for index in generator.choice(len(chances), count, p=np.array(list(chances.values())) / rest):
                name = list(chances)[index]
                drawn[name] = drawn.get(name, 0) + rest / count
        return drawn


def _most_crowded(pool: list[str]) -> str:
    """Of one player's snapshots, that whose neighbours are closest in time, so that each player's span the run."""
    gaps: dict[str, int] = {}
    for player in dict.fromkeys(name.partition("@")[0] for name in pool):
        own = [name for name in pool if name.startswith(f"{player}@")]
        steps = [int(name.partition("@")[2]) for name in own]
        gaps |= {name: later - earlier for name, earlier, later in zip(own[1:], steps, steps[2:], strict=False)}
    return min(gaps, key=gaps.__getitem__, default=pool[1])
