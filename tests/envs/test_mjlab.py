"""mjlab itself, on a CPU. It needs an older MuJoCo than the other envs do, so `make test-mjlab` runs these."""

from pathlib import Path

import numpy as np
import pytest
from rig import Rig, rows, small_job, train

import trouper

pytest.importorskip("mjlab")

CARTPOLE = {"source": "mjlab", "id": "Mjlab-Cartpole-Balance", "kwargs": {"episode_length_s": 0.5}}  # 10 steps


def make(num_envs, device):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg("Mjlab-Cartpole-Balance")
    config.scene.num_envs = num_envs
    return ManagerBasedRlEnv(config, device)


def test_episodes_are_staggered_and_keep_their_final_observations():
    (fragment,) = Rig(small_job(CARTPOLE, 1, 16, 20)).collect()
    times, envs = np.argwhere(fragment.truncated).T
    assert (len(times), fragment.terminated.any()) == (32, False)
    assert len(set(times[times < 10])) > 4
    assert set(fragment.episodes.lengths) == {10}
    before, finals = fragment.observations["obs.critic"][times, envs], fragment.final_observations["obs.critic"]
    # The cart's place, one step of 0.05 s on at its mean speed.
    np.testing.assert_allclose(finals[:, 0], before[:, 0] + 0.025 * (before[:, 3] + finals[:, 3]), atol=0.01)


@pytest.mark.parametrize("env", [CARTPOLE, {"factory": "test_mjlab:make", "batched": True}])
def test_the_policy_never_sees_the_critics_group_and_a_resume_is_exact(env):
    job = small_job(env, 1, 4, 8, algorithm={"epochs": 1}, steps=96, module_paths=[str(Path(__file__).parent)])
    train(job, steps=64)
    assert [leaf.name for leaf in trouper.load_policy("run").saved.spaces.visible] == ["obs.actor"]
    assert "info/log.Episode_Reward/smooth_reward" in rows("run")[-1] or env is not CARTPOLE
    resumed = trouper.resume("run", overrides={"steps": 96}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "straight").weights_sha256, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"id": "Mjlab-Cartpole-Balanse"}, "Mjlab-Cartpole-Balance"), ({"kwargs": {"sim.speed": 1}}, "no 'sim.speed'")],
)
def test_a_wrong_task_or_key_is_named(keys, message):
    with pytest.raises(trouper.JobError, match=message):
        train(small_job(CARTPOLE | keys, 1))
