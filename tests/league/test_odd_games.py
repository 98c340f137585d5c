import pytest
from rig import game, rows, small_job, train

import trouper


def test_a_frozen_policy_samples_in_evaluation_too():
    train(small_job(game("Hands"), algorithm={"lr": 0}), "uniform")
    train(small_job(game("Hands"), policies={"q": {"frozen": "uniform"}}, evaluation={"episodes": 200}))
    assert rows("run", "events")[-3]["std_return"] == pytest.approx((4 / 3) ** 0.5, abs=0.15)


@pytest.mark.parametrize("masked_from", [0, 1])
def test_a_mask_in_only_one_agents_info_is_obeyed_even_if_it_comes_late(masked_from):
    assert train(small_job(game("Hands", masked_from=masked_from))).status == "succeeded"


@pytest.mark.parametrize("names", [["a/x", "a/y"], ["a/b_0", "a/b_1"], [0, 1]])
@pytest.mark.parametrize("policies", ["separate", {}])
def test_a_policy_is_loaded_by_any_name_that_an_agent_may_have(names, policies):
    train(small_job(game("Hands", names=names), policies=policies, steps=32))
    assert trouper.load_policy("run", names[1]).act(0) in range(3)


def test_a_game_whose_states_openspiel_cannot_read_back_restarts_its_episodes():
    train(small_job({"source": "openspiel", "id": "negotiation"}, steps=64))
    resumed = trouper.resume("run", overrides={"steps": 128}, progress=False)
    assert (resumed.env_steps, resumed.exact) == (128, False)
