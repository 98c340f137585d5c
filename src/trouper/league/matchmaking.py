"""Whom each learning player should meet (Vinyals et al., 2019, "Grandmaster level in StarCraft II", Methods)."""

from collections.abc import Callable

import numpy as np

from trouper.agents import MAIN
from trouper.arrays import Array
from trouper.league.payoff import Payoff
from trouper.league.settings import LeagueSettings

MAIN_EXPLOITER, LEAGUE_EXPLOITER = "main-exploiter", "league-exploiter"
WEIGHTINGS: dict[str, Callable[[Array], Array]] = {
    "hard": lambda x: (1 - x) ** 2,
    "even": lambda x: x * (1 - x),
    "capped": lambda x: np.minimum(0.5, 1 - x),
    "uniform": np.ones_like,
}
BEATS = 0.7  # the win rate at which an opponent counts as beaten
_EXPLOITED, _HOPELESS = 0.3, 0.1
_TRYING = 0.2  # of a hopeless exploiter's games. Without any against the main player, it could never regain hope.
_CHECKING = 15 / 65  # of the main player's games that aren't self-play

Odds = dict[str, float]
"""The probability of each opponent."""


def prioritised(payoff: Payoff, home: str, opponents: list[str], weighting: str) -> Odds:
    weights = WEIGHTINGS[weighting](payoff.against(home, opponents))
    weights = weights if weights.sum() > 1e-10 else np.ones_like(weights)
    return dict(zip(opponents, (weights / weights.sum()).tolist(), strict=True))


def odds(payoff: Payoff, home: str, pool: list[str], settings: LeagueSettings) -> Odds:
    """A snapshot's name starts with that of the player that it was taken from."""
    of_main = [name for name in pool if name.startswith(f"{MAIN}@")]
    if home.startswith(LEAGUE_EXPLOITER):
        return prioritised(payoff, home, pool, "capped")
    if home.startswith(MAIN_EXPLOITER):
        if payoff.against(home, [MAIN])[0] > _HOPELESS:
            return {MAIN: 1.0}
        past = prioritised(payoff, home, of_main, "even")
        return {MAIN: _TRYING} | {name: (1 - _TRYING) * chance for name, chance in past.items()}
    rest, checking = 1 - settings.self_play, _CHECKING * (settings.scheme == "alphastar")
    mixed: Odds = {}
    for share, part in (
        (settings.self_play, {MAIN: 1.0}),
        (rest * (1 - checking), prioritised(payoff, MAIN, pool, settings.weighting)),
        (rest * checking, _weak_spots(payoff, pool, of_main)),
    ):
        mixed |= {name: mixed.get(name, 0) + share * chance for name, chance in part.items()}
    return mixed


def _weak_spots(payoff: Payoff, pool: list[str], of_main: list[str]) -> Odds:
    """Exploiters that still beat the main player, or else past selves that it has forgotten how to beat."""
    for candidates, limit in (
        ([name for name in pool if name.startswith(MAIN_EXPLOITER)], _EXPLOITED),
        (of_main, BEATS),
    ):
        if weak := [
            name for name, rate in zip(candidates, payoff.against(MAIN, candidates), strict=True) if rate < limit
        ]:
            return prioritised(payoff, MAIN, weak, "hard")
    return {MAIN: 1.0}
