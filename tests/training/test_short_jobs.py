import pytest
from rig import KUHN, TENSOR_CARTPOLE, toy

from trouper.spec.draft import Draft
from trouper.training.placement import is_too_short_for_ray
from trouper.training.plan import make_plan


@pytest.mark.parametrize(
    ("job", "is_short"),
    [
        ({"env": "CartPole-v1", "steps": "1M"}, True),
        ({"env": "CartPole-v1", "steps": "2M"}, False),
        ({"env": "Pendulum-v1", "algorithm": "sac", "steps": "100k"}, True),
        ({"env": "Pendulum-v1", "steps": "200k"}, False),
        ({"env": "CartPole-v1", "steps": 1, "resources": {"learners": 2}}, False),
        *(({"env": env, "steps": 1}, False) for env in (toy("Counter"), "ALE/Pong-v5", KUHN, TENSOR_CARTPOLE)),
    ],
)
def test_only_a_light_stock_env_is_left_without_ray(job, is_short):
    assert is_too_short_for_ray(make_plan(Draft.of(job).job(), None)) == is_short
