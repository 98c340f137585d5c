import pytest
from rig import train

from trouper.api.evaluation import evaluate_run


@pytest.mark.parametrize(
    ("recipe", "target"),
    [
        ("ppo-cartpole", 475),
        ("impala-cartpole", 475),
        ("a2c-cartpole", 475),
        ("rainbow-cartpole", 475),
        ("ppo-pendulum", -200),
    ],
)
@pytest.mark.long_after_the_first
def test_a_recipe_solves_its_task(recipe, target):
    train(recipe, **{"resources.actors": 0})
    assert evaluate_run("run", ["evaluation.episodes=100"]).mean_return >= target


@pytest.mark.long
def test_a_policy_from_tensor_cartpole_solves_gymnasiums():
    train("ppo-tensor-cartpole", **{"resources.actors": 0})
    assert evaluate_run("run", ["env=CartPole-v1", "evaluation.episodes=100"]).mean_return >= 475


@pytest.mark.parametrize(
    ("recipe", "steps", "target"),
    [("sac-pendulum", 8000, -250), ("td3-pendulum", 10_000, -250), ("dqn-cartpole", 25_000, 400)],
)
@pytest.mark.long
def test_a_shorter_and_narrower_run_of_a_replay_recipe_nearly_solves_its_task(recipe, steps, target):
    train(recipe, steps=steps, **{"resources.actors": 0, "network.hidden": [64, 64], "algorithm.batch_size": 128})
    assert evaluate_run("run", ["evaluation.episodes=100"]).mean_return >= target
