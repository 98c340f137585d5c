"""How each pair of players has fared lately, and the ratings that follow."""

import math
from collections.abc import Sequence

import numpy as np

from trouper.arrays import Array, State

DECAY = 0.99  # of a pair's counts, at each of its games
_PRIOR_DEVIATION = 3.0  # of a rating, in logits
_ELO = 400 / math.log(10)
_GAMES, _WINS, _STAKES, _STAKES_WON = range(4)


class Payoff:
    """A draw is half a win. Where stakes vary, a win rate can be the share of the stakes that was won."""

    def __init__(self, score: str) -> None:
        self._score, self.names = score, list[str]()
        self._counts = np.zeros((4, 0, 0))
        self._stakes: list[float] = []  # the first two that differ

    def add_player(self, name: str) -> None:
        self.names.append(name)
        self._counts = np.pad(self._counts, ((0, 0), (0, 1), (0, 1)))

    def remove_player(self, name: str) -> None:
        index = self.names.index(name)
        self._counts = np.delete(np.delete(self._counts, index, 1), index, 2)
        del self.names[index]

    def forget(self, name: str) -> None:
        index = self.names.index(name)
        self._counts[:, index] = self._counts[:, :, index] = 0

    def record(self, home: str, away: str, margins: Array) -> None:
        """Takes the home side's return minus the other's, for some games in order."""
        if home == away or home not in self.names or away not in self.names:
            return
        i, j, stakes = self.names.index(home), self.names.index(away), np.abs(margins)
        self._stakes = sorted({*self._stakes, *_sizes(stakes)})[:2]
        wins, weights = (np.sign(margins) + 1) / 2, DECAY ** np.arange(len(margins))[::-1]
        for pair, won in (((i, j), wins), ((j, i), 1 - wins)):
            added = np.array([np.ones_like(won), won, stakes, stakes * won]) @ weights
            self._counts[:, *pair] = self._counts[:, *pair] * DECAY ** len(margins) + added

    @property
    def games(self) -> Array:
        """After the decay, so 100 at most."""
        games: Array = self._counts[_GAMES]
        return games

    @property
    def win_rates(self) -> Array:
        """Of each row's player against each column's. 0.5 for a pair that hasn't played."""
        total, won = self._counts[_STAKES:] if _by_returns(self._score, self._stakes) else self._counts[:_STAKES]
        rates: Array = np.divide(won, total, out=np.full(total.shape, 0.5), where=total > 1e-12)
        return rates

    def against(self, home: str, others: list[str]) -> Array:
        rates: Array = self.win_rates[self.names.index(home), [self.names.index(name) for name in others]]
        return rates

    def played_by(self, home: str, others: list[str]) -> list[str]:
        return [name for name in others if self.games[self.names.index(home), self.names.index(name)] > 0]

    def ratings(self) -> tuple[Array, Array]:
        """Elo ratings relative to the first player, and their standard errors."""
        return bradley_terry(self.win_rates, self.games)

    def state(self) -> State:
        return {"names": list(self.names), "counts": self._counts.copy(), "stakes": list(self._stakes)}

    def load(self, state: State) -> None:
        self.names, self._counts, self._stakes = list(state["names"]), np.array(state["counts"]), list(state["stakes"])


def win_rates(margins: Sequence[Array], score: str) -> list[float]:
    """Of several matches, in which every game counts alike however old it is."""
    by_returns = _by_returns(score, _sizes(np.abs(np.concatenate(margins))))
    stakes = [np.abs(own) if by_returns and own.any() else None for own in margins]
    return [float(np.average((np.sign(own) + 1) / 2, weights=w)) for own, w in zip(margins, stakes, strict=True)]


def _sizes(stakes: Array) -> list[float]:
    """The least two."""
    return list(np.unique(stakes[stakes > 0].round(6))[:2].tolist())


def _by_returns(score: str, sizes: list[float]) -> bool:
    return score == "returns" or (score == "auto" and len(sizes) > 1)


def bradley_terry(win_rates: Array, games: Array) -> tuple[Array, Array]:
    """The most probable ratings under a Gaussian prior, by Newton's method, with Laplace's standard errors."""
    ratings, prior = np.zeros(len(games)), np.eye(len(games)) / _PRIOR_DEVIATION**2
    for _ in range(50):
        expected = 1 / (1 + np.exp(ratings[None] - ratings[:, None]))
        spreads = games * expected * (1 - expected)
        curvature = np.diag(spreads.sum(1)) - spreads + prior
        step = np.linalg.solve(curvature, (games * (win_rates - expected)).sum(1) - prior @ ratings)
        ratings += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-8:
            break
    covariance = np.linalg.inv(curvature)
    variances = covariance.diagonal() + covariance[0, 0] - 2 * covariance[0]
    return _ELO * (ratings - ratings[0]), _ELO * np.sqrt(variances.clip(0))
