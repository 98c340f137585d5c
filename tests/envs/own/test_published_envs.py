"""Published envs train by their ids, with no code of the user's."""

import sys
from pathlib import Path

import pytest
from rig import command, small_job, train

import trouper
from trouper.storage.run_folder import RunFolder

GLUE = """
def old_gym():
    import gym
    return gym.make("CartPole-v1")

def supersuit(num_envs):
    import supersuit, user_envs
    return supersuit.pettingzoo_env_to_vec_env_v1(user_envs.Pair())
"""


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("MiniGrid-DoorKey-5x5-v0", "ppo"),
        ("Foraging-5x5-2p-1f-coop-v3", "mappo"),
        ("rware-tiny-2ag-v2", "mappo"),
        ("MinAtar/Breakout-v1", "ppo"),
        ("dm_control/cartpole-balance-v0", "ppo"),
    ],
)
def test_it_trains_and_resumes_exactly(name, algorithm, monkeypatch):
    monkeypatch.setattr("trouper.envs.state.keeper.PAUSE_FACTOR", 0)
    job = small_job(name, 1, 1, 64, steps=1300, algorithm={"name": algorithm, "epochs": 1})
    train(job, **{"stop.at_step": 1100})
    result = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert (result.weights_sha256, result.inexact_reasons) == (train(job, "straight").weights_sha256, [])
    assert "isolated: auto" in Path("run/job.yaml").read_text()


def test_minigrids_mission_is_left_out_and_named_and_its_grid_is_no_picture(caplog):
    train(small_job("MiniGrid-Empty-5x5-v0", steps=1))
    assert "won't see the text in the observations of MiniGrid-Empty-5x5-v0: mission" in caplog.text
    leaves = RunFolder("run").checkpoints.policy(None).spaces.leaves
    assert [(leaf.name, leaf.codes, leaf.scale) for leaf in leaves] == [("obs.direction", 0, 1), ("obs.image", 1, 1)]
    observation, _ = sys.modules["gymnasium"].make("MiniGrid-Empty-5x5-v0").reset(seed=0)
    assert trouper.load_policy("run").act(observation) in range(7)


def test_minatar_is_filmed():
    train(small_job("MinAtar/Breakout-v1", steps=1))
    done = command("eval", "run", "--episodes", "1", "--video", "game.gif")
    assert done.returncode == 0, done.stderr
    assert Path("game.gif").read_bytes()[:10] == b"GIF89a" + (320).to_bytes(2, "little") * 2


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({"factory": "glue:old_gym"}, "old Gym.*GymV21CompatibilityV0"),
        ({"factory": "glue:supersuit", "batched": True}, "SuperSuit.*Give the PettingZoo env itself"),
    ],
)
def test_another_protocol_is_refused_with_what_to_do(env, advice):
    Path("glue.py").write_text(GLUE)
    with pytest.raises(trouper.JobError, match=advice):
        train(small_job(env))
