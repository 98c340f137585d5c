import pytest
from rig import train

from trouper.api.evaluation import evaluate_run


@pytest.mark.parametrize(
    ("recipe", "target"), [("ppo-cartpole", 475), ("impala-cartpole", 475), ("ppo-pendulum", -200)]
)
def test_a_recipe_solves_its_task(recipe, target):
    train(recipe, **{"resources.actors": 0})
    assert evaluate_run("run", ["evaluation.episodes=100"]).mean_return >= target
