import json

import numpy as np
import pytest
import torch
from rig import KUHN, PONG, Rig, command, game, rows, small_job, timeless_rows, train

import trouper
from trouper.api.league import standings, tournament
from trouper.distributions import Categorical, Gaussian, Mixed
from trouper.envs.tensor.pong import Pong, track
from trouper.storage.run_folder import RunFolder
from trouper.weights import Weights

BUSY = {"snapshot_every_steps": 64, "exploiter_timeout_steps": 128, "pool_size": 4, "opponents": 2}
RELAY = game("Relay", vary=True)


def saved_pool(run, step):
    return {
        name: Weights.pack(0, arrays).sha256()
        for name, arrays in RunFolder(run).checkpoints.state(step)["pool"].items()
    }


def test_a_snapshot_never_changes_and_an_exploiter_is_snapshotted_before_it_is_reset():
    league = {**BUSY, "pool_size": 50}
    train(small_job(RELAY, 2, 8, 4, league=league, checkpoint={"every_steps": 64, "keep": 9}))
    early, late = saved_pool("run", 128), saved_pool("run", 256)
    assert early.items() < late.items()
    assert len(set(late.values())) == len(late)
    weights = RunFolder("run").checkpoints.policy(128).weights
    first = Rig(small_job(RELAY, league=league)).learner.weights().part("main-exploiter-0/").sha256()
    assert weights.part("main/").sha256() == early["main@128"]
    assert weights.part("main-exploiter-0/").sha256() == first != early["main-exploiter-0@128"]


def test_a_game_keeps_its_players_to_its_end_and_the_home_player_changes_sides(monkeypatch):
    from trouper.rollout.game_shard import GameShard
    from trouper.rollout.table import Table

    games, shards, play, build = {}, [], Table.play, GameShard.__init__

    def watched(table, teams, *args):
        for env, (players, length) in enumerate(zip(table.players, table.lengths, strict=True)):
            names = tuple(shards[0]._names[player] for player in players)
            if not length:
                games.setdefault(env, []).append(names)
            assert games[env][-1] == names
        return play(table, teams, *args)

    monkeypatch.setattr(GameShard, "__init__", lambda shard, *args: shards.append(shard) or build(shard, *args))
    monkeypatch.setattr(Table, "play", watched)
    league = {"scheme": "fictitious", "snapshot_every_steps": 8, "pool_size": 2, "opponents": 1}
    train(small_job(RELAY, 1, 4, 2, steps=900, league=league, algorithm={"epochs": 1, "minibatches": 1}))
    for own in games.values():
        assert set(np.abs(np.diff([names.index("main") for names in own]))) == {1}
    assert len({name for own in games.values() for names in own for name in names}) > 5
    assert len(shards[0]._held) <= 4


@pytest.mark.parametrize(
    ("env", "keys"),
    [
        (KUHN, {"algorithm": {"magnet_weight": 0.5, "magnet_steps": 100, "barrier_weight": 0.1, "epochs": 1}}),
        (RELAY, {"algorithm": "impala", "network": {"memory": "gru", "memory_size": 4}}),
        (game("Crowd"), {"algorithm": {"name": "mappo", "epochs": 1}}),  # two runners against a pilot
    ],
)
@pytest.mark.long_after_the_first
def test_a_league_resumes_with_its_pool(env, keys):
    job = small_job(env, 2, 4, 4, steps=512, league=BUSY, evaluation=False, **keys)
    train(job, steps=320)
    resumed = trouper.resume("run", overrides={"steps": 512}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "straight").weights_sha256, True)
    assert timeless_rows("run") == timeless_rows("straight")
    assert standings("run") == standings("straight")
    assert saved_pool("run", 512) == saved_pool("straight", 512)
    assert len(saved_pool("run", 512)) == 4


def test_the_payoff_is_the_home_sides():
    """In Relay, b always earns more. So whoever has had that seat less often of late is behind."""
    train(small_job(game("Relay"), 1, 1, 7, steps=7, league={"scheme": "fictitious"}, algorithm={"minibatches": 1}))
    assert (rows("run")[0]["episode_return"], standings("run")["payoff"][0][1]) == (70, 1)


@pytest.mark.long
def test_kuhns_exploitability_is_openspiels_and_falls_and_the_command_shows_standings_and_tournaments():
    import pyspiel
    from open_spiel.python import policy as policies
    from open_spiel.python.algorithms.exploitability import exploitability

    train(small_job(KUHN, steps=1, league={}, algorithm={"lr": 0}), "uniform")
    assert rows("uniform")[-1]["exploitability"] == pytest.approx(0.458, abs=0.01)
    train("league-kuhn", steps=400_000, **{"resources.actors": 0, "league.snapshot_every_steps": 200_000})
    policy, kuhn = trouper.load_policy("run"), pyspiel.load_game("kuhn_poker")

    def chances(state):
        return dict(enumerate(policy.probabilities(state.information_state_tensor(), mask=state.legal_actions_mask())))

    expected = exploitability(kuhn, policies.tabular_policy_from_callable(kuhn, chances))
    assert rows("run")[-1]["exploitability"] == pytest.approx(expected, abs=1e-6)
    assert expected < 0.12
    table = json.loads(command("league", "run", "--json").stdout)
    assert [player["kind"] for player in table["players"]] == ["main", *["snapshot"] * (len(table["payoff"]) - 1)]
    assert "uniform" in command("league", "run", "--against", "uniform", "--against", "random").stdout
    returns = np.array(tournament("run", ["uniform", "random"], 4000, False)["returns"])
    assert returns[0, 1:].min() > 0.08 > abs(returns[1, 2])
    np.testing.assert_allclose(returns, -returns.T)


def test_a_run_without_a_league_has_no_standings():
    train(small_job(PONG, steps=1))
    with pytest.raises(trouper.JobError, match="not trained with a `league`"):
        standings("run")


@pytest.mark.parametrize("pixels", [False, True])
def test_pongs_tracker_beats_random_play_from_either_end(pixels):
    torch.manual_seed(0)
    env, totals, playing, at_left = Pong(40, pixels=pixels), torch.zeros(40), torch.ones(40), torch.arange(40) < 20
    seen, _ = env.reset()
    while playing.any():
        tracked = torch.tensor([track(seen["left" if left else "right"][i].numpy()) for i, left in enumerate(at_left)])
        aimless = torch.randint(3, (40,))
        seen, rewards, terminated, truncated, _ = env.step(
            {"left": tracked.where(at_left, aimless), "right": aimless.where(at_left, tracked)}
        )
        totals += playing * rewards["left"].where(at_left, rewards["right"])
        playing *= ~(terminated | truncated)
    assert (totals > 0).float().mean() >= 0.95


def test_the_magnets_divergence_is_torchs():
    torch.manual_seed(0)
    outputs, log_stds, mask = (
        torch.randn(2, 5, 7),
        torch.randn(2, 2),
        torch.tensor([True, True, False, True, True]).repeat(5, 1),
    )
    parts = [
        [
            torch.distributions.Categorical(logits=own[:, :2]),
            torch.distributions.Categorical(logits=own[:, 3:5]),
            torch.distributions.Independent(torch.distributions.Normal(own[:, 5:], log_std.exp()), 1),
        ]
        for own, log_std in zip(outputs, log_stds, strict=True)
    ]
    table = torch.tensor([[0, 1, 2], [3, 4, 5]])
    first, second = (
        Mixed(x[:, :5], mask, table, Gaussian(x[:, 5:], y)) for x, y in zip(outputs, log_stds, strict=True)
    )
    found = first.kl(second)
    torch.testing.assert_close(found, sum(map(torch.distributions.kl_divergence, *parts)))


def test_the_barrier_keeps_its_pull_on_a_rare_option_and_has_none_on_an_illegal_one():
    outputs = torch.tensor([[0.0, -30.0, 5.0, 0.7]], requires_grad=True)  # three options, and a Gaussian's mean
    mask, gaussian = torch.tensor([[True, True, False]]), Gaussian(outputs[:, 3:], torch.zeros(1))
    found = Mixed(outputs[:, :3], mask, torch.tensor([[0, 1, 2]]), gaussian).kl_from_uniform()
    torch.testing.assert_close(Categorical(outputs[:, :3], mask).kl_from_uniform(), found)
    torch.testing.assert_close(found, 15 - torch.tensor([2.0]).log())
    torch.testing.assert_close(torch.autograd.grad(found, outputs)[0], torch.tensor([[0.5, -0.5, 0.0, 0.0]]))


def test_a_resumed_league_resets_its_exploiters_to_the_warm_start():
    train(small_job(RELAY, league=BUSY), "origin")
    job = small_job(RELAY, league=BUSY, network={"init_from": "origin"}, steps=512)
    train(job, steps=96)
    resumed = trouper.resume("run", overrides={"steps": 512}, progress=False)
    assert resumed.weights_sha256 == train(job, "straight").weights_sha256
