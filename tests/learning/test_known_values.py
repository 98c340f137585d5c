import subprocess
import sys

import pytest
from rig import small_job, toy, train

import trouper
from trouper.api.evaluation import evaluate_run

both = pytest.mark.parametrize("name", ["ppo", "impala"])


def constant_task(name, ending, mode=None, **keys):
    env = toy("Counter", mode, length=5, constant=True, ending=ending)
    train(small_job(env, envs=4, length=16, steps=25_000, algorithm={"name": name, "gamma": 0.9}, **keys))
    return trouper.load_policy("run").value([0.0])


@both
@pytest.mark.parametrize(
    ("mode", "normalize"),
    [(None, {}), ("NEXT_STEP", {}), ("SAME_STEP", {"rewards": True}), ("DISABLED", {"values": False})],
)
@pytest.mark.long_after_the_first
def test_a_time_limit_bootstraps_to_the_value_of_an_endless_task(name, mode, normalize):
    assert constant_task(name, "truncated", mode, normalize=normalize) == pytest.approx(10, abs=0.3)


@both
@pytest.mark.long_after_the_first
def test_an_ending_that_is_also_terminal_does_not_bootstrap(name):
    # The mean over five steps of 1 + 0.9 + ... is 2.63. Bootstrapping within episodes pulls that up to 3.57.
    assert 2.5 < constant_task(name, "both") < 3.6


@both
@pytest.mark.parametrize("scale", [1e-3, 1e4])
@pytest.mark.long_after_the_first
def test_observations_near_1000_and_rewards_of_any_scale_are_learned_and_load_in_a_new_process(name, scale):
    train(small_job(toy("Sign", centre=1000, scale=scale), envs=4, length=16, steps=10_000, algorithm=name))
    assert evaluate_run("run", ["evaluation.episodes=200"]).mean_return > 0.93 * scale
    script = (
        "import sys, trouper; policy = trouper.load_policy('run'); "
        "print(policy.act([999.5]), policy.act([1000.5]), 'ray' in sys.modules, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "1", "False", "False"]


@both
@pytest.mark.long_after_the_first
def test_a_box_policy_finds_the_best_corner(name):
    train(small_job(toy("Strict", actions="uneven"), envs=4, length=16, steps=10_000, algorithm=name))
    assert trouper.load_policy("run").act([0.0])[1] > 18
