"""What each agent's policy learns from."""

from collections import Counter

import numpy as np
import pytest
import torch
from rig import KUHN, PONG, SPREAD, TICTACTOE, Rig, game, small_job

from trouper.batches.trajectories import Trajectories
from trouper.devices.base import Device
from trouper.envs.games.base import Hall
from trouper.rollout.agent_spec import Scripted


def transitions(rig, rounds, policy):
    """Counts each (observation, reward, next observation or None at a termination)."""
    found = Counter()
    for play in (play for _ in range(rounds) for play in rig.collect() if ("main", policy) in play.fragments):
        batch = Trajectories.join([Trajectories.of(play.fragments["main", policy], Device())])
        seen = batch.observations["obs"]
        columns = seen[:-1], batch.rewards, batch.following(seen, batch.final_observations["obs"]), batch.terminated
        for now, reward, following, terminated in zip(*(column[batch.valid] for column in columns), strict=True):
            found[now.max().item(), reward.item(), None if terminated else following.max().item()] += 1
        # No step's advantage may run on into a row that isn't its own next step.
        assert (batch.valid[1:] | (batch.terminated | batch.truncated | ~batch.valid)[:-1]).all()
    return found


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("length", [1, 2, 5, 14])
@pytest.mark.parametrize("ending", ["truncations", "terminations"])
def test_a_move_gathers_the_rewards_until_its_agents_next_turn_also_across_fragments(ending, length, memory):
    keys = {"policies": "separate", "network": {"memory": memory}, "algorithm": {"minibatches": 1}}
    job, last = small_job(game("Relay", ending=ending), 1, 3, length, **keys), 7 if ending == "truncations" else None
    expected = {"a": [(0, 1, 1), (1, 2, 3), (3, 1, 4), (4, 2, 6), (6, 1, last)], "b": [(2, 30, 5), (5, 20, last)]}
    for policy, moves in expected.items():
        assert transitions(Rig(job), 70 // length, policy) == dict.fromkeys(moves, 30)


def test_agents_that_leave_early_join_late_and_have_other_spaces():
    policies = {"runner": {"agents": "runner_*", "scripted": "game_envs:always", "kwargs": {"action": 2}}}
    pilot = transitions(Rig(small_job(game("Crowd"), 1, 2, 3, policies=policies)), 4, "pilot")
    assert Counter((now, following) for now, _, following in pilot.elements()) == {(1, 2): 6, (2, 3): 6, (3, 4): 6}
    runners = transitions(Rig(small_job(game("Crowd"), 1, 2, 3)), 4, "runner")
    expected = {(0, 1): 12, (1, 2): 6, (1, None): 6, (2, 3): 6, (3, 4): 6}
    assert Counter((now, following) for now, _, following in runners.elements()) == expected


def test_tictactoe_moves_0_3_1_4_2_end_with_a_win_for_the_first_and_a_loss_for_the_second():
    rig = Rig(small_job(TICTACTOE, 1, 1, 5, policies="separate", algorithm={"minibatches": 1}))
    games, moves = rig.actor._shards[0]._table.games, iter([0, 3, 1, 4, 2])
    step = games.step
    games.step = lambda actions: step({0: np.full(2, next(moves))})
    (play,) = rig.collect()
    for agent, rewards in (("player_1", [0, 0, 1]), ("player_2", [0, -1])):
        fragment = play.fragments["main", agent]
        assert fragment.rewards[fragment.valid].tolist() == rewards
        assert fragment.terminated[fragment.valid].tolist() == [reward != 0 for reward in rewards]
    assert (play.steps, play.episodes.lengths.tolist(), play.info["player_2/return"]) == (5, [5], [-1, 1])


@pytest.mark.parametrize("algorithm", [{"name": "mappo", "epochs": 1}, {"name": "impala"}])
@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize("env", [game("Crowd", with_state=True), game("Crowd"), game("Relay", vary=True), KUHN, PONG])
def test_the_learner_finds_the_probabilities_that_each_policy_acted_with(env, memory, algorithm):
    """At a rate of 0, since a move that is still open when a fragment ends was made by the version before."""
    keys = {"algorithm": {**algorithm, "lr": 0}, "network": {"memory": memory}, "normalize": {"observations": False}}
    rig = Rig(small_job(env, 2, 4, 5, **keys))
    for key, learner in rig.learner._learners.items():  # so that every input matters
        torch.nn.init.normal_(learner.model.policy[-1].weight, std=0.3)
        rig.learner._latest[key] = learner.weights().unpack()
    for _ in range(3):
        assert max(abs(value) for name, value in rig.learn().items() if name.endswith("kl")) < 1e-6


def test_running_returns_follow_each_agent():
    keys = {"policies": "separate", "algorithm": {"gamma": 0.5, "minibatches": 1}, "normalize": {"rewards": True}}
    rig = Rig(small_job(game("Relay"), 1, 1, 2, **keys))
    fragments = [play.fragments["main", "a"] for _ in range(7) for play in rig.collect()]
    assert np.concatenate([f.running_returns[f.valid] for f in fragments]).tolist() == [1, 2.5, 2.25, 3.125, 2.5625] * 2


@pytest.mark.parametrize("name", ["leduc_poker", "goofspiel(num_cards=4)", "connect_four"])
def test_openspiels_games_pay_their_returns_and_show_what_openspiel_does(name):
    rig = Rig(small_job({"source": "openspiel", "id": name}, 1, 1))
    agents, generator = rig.plan.policy_mapping.agent_spec.agents, np.random.default_rng(0)
    games, random = (
        rig.plan.sources.own.open_games(Hall(1, agents, False, generator), 0, 0),
        Scripted("random", {}, rig.plan.sources.own.code),
    )
    for _ in range(5):
        games.start(np.arange(1))
        total, over = 0, False
        while not over:
            slots, actions, (board,) = np.flatnonzero(games.acting), games.blank_actions(), games._boards
            seen, see = (
                games.view(slots, False),
                board.observation_tensor if name == "connect_four" else board.information_state_tensor,
            )
            assert seen["obs"].tolist() == [see(slot) for slot in slots]
            assert [np.flatnonzero(mask).tolist() for mask in seen["mask"]] == [
                board.legal_actions(slot) for slot in slots
            ]
            actions[0][slots] = random.act(agents.spaces[0], seen, [], generator)
            turn = games.step(actions)
            total, (over,) = total + turn.rewards[0], turn.over
        assert total.tolist() == board.returns()


def test_vmas_shards_of_one_process_keep_their_own_generators():
    alone, together = (Rig(small_job(SPREAD, shards)) for shards in (1, 2))
    for _ in range(2):
        plays = *alone.collect(), *together.collect()
        one, first, second = (play.fragments["main", "agent"].observations["obs"] for play in plays)
        np.testing.assert_array_equal(one, first)
        assert (first != second).any()
