"""`algorithm: auto`."""

from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from every_algorithm import BITS, PENDULUM
from recordings import collect
from rig import KUHN, TENSOR_PENDULUM, small_job, toy, train

import trouper
from trouper.api.training import check


def resolved(env, **keys):
    return yaml.safe_load(check({"env": env, "algorithm": "auto", **keys}))


@pytest.mark.parametrize(
    ("env", "keys", "name"),
    [
        (PENDULUM, {"steps": 300_000}, "flashsac"),
        (PENDULUM, {"steps": 5_000_000}, "ppo"),
        (PENDULUM, {"steps": 5_000_000, "replay": {"capacity": 10_000}}, "flashsac"),
        (PENDULUM, {"steps": 50_000, "normalize": {"rewards": False}}, "tqc"),
        (PENDULUM, {"normalize": {"values": True}}, "ppo"),
        (PENDULUM, {"network": {"memory": "gru"}}, "ppo"),
        ("CartPole-v1", {"steps": 50_000}, "dqn"),
        ("CartPole-v1", {"steps": 50_000, "network": {"critic": {"hidden": [8]}}}, "sac"),
        ("CartPole-v1", {}, "ppo"),
        (BITS, {"replay": {"hindsight": True}}, "dqn"),
        ("PointMaze_UMaze-v3", {"replay": {"hindsight": True}}, "tqc"),
        (TENSOR_PENDULUM, {"steps": 50_000}, "ppo"),
        (KUHN, {"steps": 50_000}, "ppo"),
        (KUHN, {"league": {}}, "mmd"),
    ],
)
def test_it_resolves_to_the_job_that_names_its_choice(env, keys, name):
    assert resolved(env, **keys) == resolved(env, **keys, algorithm=name)


def test_actions_without_bounds_get_ppo_and_a_hint(caplog):
    Path("free.py").write_text(
        "import gymnasium as gym\n"
        "def make():\n"
        "    env = gym.make('Pendulum-v1')\n"
        "    env.action_space = gym.spaces.Box(-float('inf'), float('inf'), (1,))\n"
        "    return env\n"
    )
    assert resolved({"factory": "free:make"}, steps=10_000)["algorithm"]["name"] == "ppo"
    assert "env.action_bounds" in caplog.text


def test_a_dataset_gets_iql(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").absolute()))
    collect("pendulum-v0", gym.make("Pendulum-v1", max_episode_steps=11), 2)
    assert resolved(PENDULUM, dataset="pendulum-v0")["algorithm"]["name"] == "iql"


def test_it_takes_gamma_and_no_key_of_one_algorithm():
    assert resolved(toy("Sign"), algorithm={"name": "Auto", "gamma": 0.9})["algorithm"]["gamma"] == 0.9
    with pytest.raises(trouper.JobError, match=r"'algorithm\.epochs'; .*name the algorithm"):
        resolved(PENDULUM, algorithm={"name": "auto", "epochs": 2})


def test_more_steps_never_change_the_choice_of_a_run_or_of_those_that_start_from_it():
    job = small_job(PENDULUM, algorithm="auto", network={"hidden": [16]}, steps=560)
    first = train(job, "first")
    assert first.weights_sha256 == train("first/job.yaml", "again").weights_sha256
    for keys in ({"continue_from": "first"}, {"network": {"init_from": "first"}}):
        later = yaml.safe_load(check(job | keys | {"steps": 5_000_000}))
        assert later["algorithm"]["name"] == "flashsac"
    assert trouper.resume("first", overrides={"steps": 640, "algorithm": "auto"}, progress=False).exact


def test_a_branch_keeps_the_keys_of_its_parents_algorithm():
    train(small_job("CartPole-v1", algorithm={"epochs": 2}), "first")
    later = yaml.safe_load(check(small_job("CartPole-v1", algorithm="auto", continue_from="first", steps=512)))
    assert later["algorithm"]["epochs"] == 2
