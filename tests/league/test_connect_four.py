import numpy as np
import pyspiel
import pytest
import torch
from rig import train

import trouper
from trouper.recipes.connect_four import OpenLines

SMALL = {"resources.actors": 0, "rollout.envs_per_shard": 8, "steps": 512}


def positions(games):
    generator = np.random.default_rng(0)
    for _ in range(games):
        state = pyspiel.load_game("connect_four").new_initial_state()
        while not state.is_terminal():
            yield state.clone()
            state.apply_action(generator.choice(state.legal_actions()))


def test_the_encoder_marks_the_moves_that_win_by_openspiels_rules_whatever_the_standardisation():
    states, encoder = list(positions(30)), OpenLines({"obs": (126,)})
    seen = torch.tensor([state.observation_tensor() for state in states])
    wins = [
        [move in s.legal_actions() and s.child(move).returns()[s.current_player()] > 0 for move in range(7)]
        for s in states
    ]
    features = encoder({"obs": seen})
    assert len(encoder.lines) == 69
    assert np.sum(wins) > 30
    assert (features[:, 14:21] > 0).tolist() == wins
    assert torch.equal(encoder({"obs": (seen - seen.mean(0)) / (seen.std(0) + 1e-4)}), features)


def test_the_recipe_trains_and_plays_and_refuses_another_board():
    train("league-connect-four", **SMALL)
    policy = trouper.load_policy("run")
    assert all(policy.act(s.observation_tensor(), s.legal_actions_mask()) in s.legal_actions() for s in positions(3))
    with pytest.raises(trouper.JobError, match="usual size"):
        train("league-connect-four", "other", **SMALL, **{"env.kwargs.rows": 5})
