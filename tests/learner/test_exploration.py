"""RND's bonus, and correlated noise."""

import numpy as np
import pytest
import torch
from rig import TENSOR_PENDULUM, Rig, replay_job, small_job, toy

from trouper.networks import Inputs


def test_the_bonus_is_standardised_and_highest_where_the_predictor_has_not_been():
    rig = Rig(small_job("CartPole-v1", algorithm={"gamma": 0.9}, exploration={"rnd": {"weight": 3, "updates": 100}}))
    torch.manual_seed(0)
    rnd, usual, novel = rig.learner._source.rnd, 1 + 0.1 * torch.randn(90, 4), -1 + 0.1 * torch.randn(10, 4)
    both, is_usual = Inputs({"flat": torch.cat([usual, novel])}), torch.arange(100) < 90
    with rig.learner._context.active():
        rnd.learn(both, is_usual)
        bonuses = rnd.bonuses(both, torch.ones(100, dtype=torch.bool))
    assert bonuses[90:].min() > 0 > bonuses[:90].max()
    assert (bonuses.mean().item(), bonuses.std(correction=0).item()) == pytest.approx((0, 0.3), abs=1e-5)


@pytest.mark.parametrize("job", [small_job(toy("Wanderer")), replay_job("sac", toy("Wanderer"))], ids=["ppo", "sac"])
def test_it_changes_the_rewards_that_are_learned_from_and_no_others(job):
    def trained(exploration):
        rig = Rig(job | {"exploration": exploration})
        metrics = [rig.learn() for _ in range(4)]
        return rig.learner.weights().sha256(), "rnd_loss" in metrics[-1]

    light, heavy = (trained({"rnd": {"weight": weight}}) for weight in (0, 100))
    assert light[0] != heavy[0]
    assert (light[1], trained({})[1]) == (True, False)


@pytest.mark.parametrize("env", ["Pendulum-v1", TENSOR_PENDULUM], ids=["gymnasium", "tensor"])
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_noise_is_correlated_across_fragments_and_keeps_its_distribution(env, name):
    """A new PPO policy has a mean near 0, and SAC's warm-up is uniform."""
    keys = {"algorithm": name, "network": {"log_std": -1}, "exploration": {"noise_correlation": 0.8}}
    rig = Rig(small_job(env, shards=1, envs=40, length=2, steps=10_000, **keys))
    actions = np.concatenate([rig.collect()[0].actions[..., 0] for _ in range(100)])
    for first in (0, 1):  # within a fragment, and between two
        pairs = actions[first:-2:2].ravel(), actions[first + 1 : -1 : 2].ravel()
        assert np.corrcoef(*pairs)[0, 1] == pytest.approx(0.8, abs=0.03)
    assert actions.std() == pytest.approx(np.exp(-1) if name == "ppo" else 3**-0.5, rel=0.06)
