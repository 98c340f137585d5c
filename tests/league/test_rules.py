from collections import Counter

import numpy as np
import pytest

from trouper.experience import Results
from trouper.league.league import League
from trouper.league.matchmaking import odds, prioritised
from trouper.league.payoff import Payoff, bradley_terry, win_rates
from trouper.league.settings import LeagueSettings

MAIN_EXPLOITER, LEAGUE_EXPLOITER = "main-exploiter-0", "league-exploiter-0"


def payoff_with(rates, home="main"):
    """Win rates from one won and one lost game, whose stakes are in that proportion."""
    payoff = Payoff("returns")
    for name in dict.fromkeys(["main", home, *rates]):
        payoff.add_player(name)
    for away, rate in rates.items():
        payoff.record(home, away, np.array([rate / 0.99, rate - 1]))
    return payoff


def test_counts_decay_at_each_game_and_an_unplayed_pair_counts_a_half():
    payoff, margins, games, wins = Payoff("auto"), np.random.default_rng(0).integers(-1, 2, 300), 0, 0
    for name in "abc":
        payoff.add_player(name)
    for some in np.split(margins, [1, 50]):
        payoff.record("a", "b", some)
    for margin in margins:
        games, wins = 0.99 * games + 1, 0.99 * wins + (margin + 1) / 2
    expected = [[0.5, wins / games, 0.5], [1 - wins / games, 0.5, 0.5], [0.5] * 3]
    np.testing.assert_allclose(payoff.win_rates, expected)
    assert payoff.games[1, 0] == pytest.approx(games)


@pytest.mark.parametrize(("score", "rate"), [("auto", 0.25), ("returns", 0.25), ("wins", 0.75)])
def test_where_stakes_vary_three_small_wins_do_not_make_up_for_a_large_loss(score, rate):
    payoff = Payoff(score)
    payoff.add_player("a"), payoff.add_player("b")
    payoff.record("a", "b", np.array([1, 1, -9, 1]))
    assert payoff.against("a", ["b"]) == pytest.approx(rate, abs=0.01)
    assert win_rates([np.array([1, 1, -9, 1]), np.zeros(2)], score) == [rate, 0.5]


def test_ratings_recover_elos_and_are_less_certain_with_fewer_games():
    elos = np.array([0, 200, -100.0])
    rates, games = 1 / (1 + 10 ** ((elos - elos[:, None]) / 400)), 1 - np.eye(3)
    ratings, errors = bradley_terry(rates, 1e5 * games)
    np.testing.assert_allclose(ratings, elos, atol=0.1)
    np.testing.assert_allclose(bradley_terry(rates, 1e3 * games)[1], 10 * errors, rtol=0.01)
    # Two even players: the error of a logit from n games is 2 / sqrt(n).
    assert bradley_terry(np.full((2, 2), 0.5), 1e4 * (1 - np.eye(2)))[1][1] == pytest.approx(
        0.02 * 400 / np.log(10), rel=1e-3
    )


@pytest.mark.parametrize(
    ("weighting", "weights"), [("hard", [0.64, 0.25, 0.01]), ("even", [0.16, 0.25, 0.09]), ("capped", [0.5, 0.5, 0.1])]
)
def test_the_weightings(weighting, weights):
    found = prioritised(payoff_with(rates := {"a": 0.2, "b": 0.5, "c": 0.9}), "main", list(rates), weighting)
    np.testing.assert_allclose(list(found.values()), np.array(weights) / sum(weights))


@pytest.mark.parametrize(
    ("past", "exploiter", "checked"), [(0.6, 0.2, f"{MAIN_EXPLOITER}@9"), (0.6, 0.4, "main@0"), (0.8, 0.4, "main")]
)
def test_the_main_player_meets_itself_35_the_pool_50_and_its_weak_spots_15_times_in_100(past, exploiter, checked):
    rates = {"main@0": past, f"{MAIN_EXPLOITER}@9": exploiter}
    expected = Counter(
        {name: 0.5 * (1 - x) ** 2 / ((1 - past) ** 2 + (1 - exploiter) ** 2) for name, x in rates.items()}
    )
    expected.update({"main": 0.35}), expected.update({checked: 0.15})
    assert odds(payoff_with(rates), "main", list(rates), LeagueSettings(scheme="alphastar")) == pytest.approx(
        dict(expected)
    )


@pytest.mark.parametrize(("rate", "expected"), [(0.2, {"main": 1}), (0.05, {"main": 0.2, "main@0": 0.8})])
def test_a_main_exploiter_without_a_chance_mostly_meets_the_main_players_past(rate, expected):
    payoff = payoff_with({"main": rate, "main@0": 0.5, "league-exploiter-0@1": 0.5}, MAIN_EXPLOITER)
    assert odds(payoff, MAIN_EXPLOITER, payoff.names[2:], LeagueSettings()) == expected


def test_exploiters_are_snapshotted_on_a_win_or_a_time_out_and_reset_always_or_a_quarter_of_the_time():
    league = League(
        LeagueSettings(scheme="alphastar", snapshot_every_steps=10, exploiter_timeout_steps=30, pool_size=8), 0, 4
    )
    assert league.advance([], 0) == ({"main@0": "main"}, [])
    assert league.advance([Results(MAIN_EXPLOITER, "main", np.tile([1, 1, -1], 50))], 10) == ({"main@10": "main"}, [])
    assert league.advance([Results(MAIN_EXPLOITER, "main", np.ones(30))], 11) == (
        {f"{MAIN_EXPLOITER}@11": MAIN_EXPLOITER},
        [MAIN_EXPLOITER],
    )
    assert league.payoff.against(MAIN_EXPLOITER, ["main"]) == 0.5
    changes = [league.advance([], 30 * i) for i in range(2, 402)]
    assert all(set(each.snapshots.values()) == set(league.players) for each in changes)
    resets = Counter(player for each in changes for player in each.resets)
    assert resets == {MAIN_EXPLOITER: 400, LEAGUE_EXPLOITER: pytest.approx(100, abs=25)}
    steps = [int(name.partition("@")[2]) for name in league.pool]
    assert (len(steps), steps[0], steps[-1]) == (8, 0, 30 * 401)
    assert {f"{player}@{30 * 401}" for player in league.players} < set(league.pool)


def test_a_full_pool_spans_the_run_for_each_player_though_their_snapshots_coincide():
    league = League(
        LeagueSettings(scheme="alphastar", snapshot_every_steps=1, exploiter_timeout_steps=5, pool_size=21), 0, 4
    )
    for step in range(301):
        assert set(league.advance([], step).snapshots) <= set(league.pool)
    for player in league.players:
        assert np.diff([int(n.partition("@")[2]) for n in league.pool if n.startswith(f"{player}@")]).max() < 100


@pytest.mark.parametrize(("scheme", "itself"), [("self_play", 1), ("fictitious", 0), ("alphastar", 0.35)])
def test_a_lineup_is_small_however_large_the_pool_and_follows_the_odds_over_time(scheme, itself):
    league, met = League(LeagueSettings(scheme=scheme, snapshot_every_steps=1, opponents=2).fitted(), 0, 4), Counter()
    for step in range(20):
        league.advance([], step)
    league._settings = league._settings.model_copy(update={"snapshot_every_steps": 10**9})
    for step in range(20, 820):
        league.advance([Results("main", "main", np.zeros(4))], step)
        matches = {away: chance for home, away, chance in league.lineup.matches if home == "main"}
        assert len(matches) <= 3
        met.update({away: chance / sum(matches.values()) / 800 for away, chance in matches.items()})
    assert met.pop("main", 0) == pytest.approx(itself)
    assert [met[name] for name in league.pool] == pytest.approx([(1 - itself) / 20] * 20, abs=0.02)
