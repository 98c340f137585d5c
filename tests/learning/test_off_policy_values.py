import numpy as np
import pytest
from rig import replay_job, rows, toy, train

import trouper
from trouper.api.evaluation import evaluate_run

QUICK = {"lr": 3e-3, "tau": 0.2, "gamma": 0.9, "batch_size": 32}
COLD = {"temperature": 1e-4}


@pytest.mark.parametrize(
    ("name", "box", "keys"),
    [
        ("sac", True, COLD),
        ("sac", False, COLD),
        ("td3", True, {}),
        ("tqc", True, {**COLD, "quantiles": 5, "dropped_quantiles": 0}),
        ("dqn", False, {"quantiles": 5}),
        ("dqn", False, {}),
        ("dqn", False, {"distributional": {"low": 0, "high": 20, "atoms": 21}}),
    ],
)
@pytest.mark.parametrize(("ending", "least", "most"), [("truncated", 9.7, 10.3), ("both", 2.4, 3.8)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(name, box, keys, ending, least, most):
    env = toy("Counter", "NEXT_STEP", length=5, constant=True, ending=ending, box=box)
    train(replay_job(name, env, steps=800, algorithm={**QUICK, **keys, "updates_per_step": 1}))
    assert least < np.mean([row["q_value"] for row in rows("run")[-4:]]) < most


def test_returns_beyond_the_support_are_reported():
    env = toy("Counter", reward=30)
    train(replay_job("dqn", env, algorithm={**QUICK, "distributional": {"low": -2, "high": 2}}))
    assert rows("run")[-1]["outside_support"] == pytest.approx(1)


@pytest.mark.parametrize("name", ["sac", "dqn"])
def test_observations_near_1000_are_learned_with_priorities_and_tiny_rewards(name):
    keys = {"replay": {"prioritized": True, "shards": 2}, "normalize": {"rewards": True}}
    train(replay_job(name, toy("Sign", scale=1e-3), steps=2000, algorithm=QUICK, **keys))
    assert evaluate_run("run", ["evaluation.episodes=200"]).mean_return > 0.93e-3


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_a_box_policy_finds_the_best_corner_of_the_bounds_that_it_was_given(name):
    env = {**toy("Strict", actions="uneven"), "action_bounds": [-1, 9]}
    train(replay_job(name, env, steps=600, algorithm={**QUICK, "layer_norm": True, **(COLD if name == "sac" else {})}))
    assert 7.5 < trouper.load_policy("run").act([0.0])[1] <= 9


@pytest.mark.parametrize("name", ["sac", "dqn"])
@pytest.mark.parametrize("mask", ["obs", "info"])
def test_a_masked_policy_stays_legal_and_takes_the_best_legal_action(name, mask):
    train(replay_job(name, toy("Strict", mask=mask, empty_at=4), steps=2000, algorithm={**QUICK, "gamma": 0.3}))
    policy, observation = trouper.load_policy("run"), {"x": [0.0]} if mask == "obs" else [0.0]
    assert [policy.act(observation, mask=legal) for legal in ([1, 1, 1], [1, 1, 0], [1, 0, 0])] == [1, 0, -1]
    probabilities = policy.probabilities(observation, mask=[1, 0, 1])
    assert (probabilities[1], probabilities.sum()) == (0, pytest.approx(1))
    with pytest.raises(ValueError, match="only the policy of an on-policy actor-critic"):
        policy.value(observation)


@pytest.mark.parametrize(("env", "entropy"), [(toy("Sign"), 0.3), (toy("Strict", actions="scalar"), -0.5)])
def test_the_temperature_brings_the_entropy_to_its_target(env, entropy):
    keys = {**QUICK, "lr": 0.01, "gamma": 0, "target_entropy": entropy, "updates_per_step": 1}
    train(replay_job("sac", env, steps=2000, algorithm=keys))
    assert np.mean([row["entropy"] for row in rows("run")[-8:]]) == pytest.approx(entropy, abs=0.1)
