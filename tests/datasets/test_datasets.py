"""What reaches the replay from a dataset, and what is refused."""

import json
import shutil
import signal
from pathlib import Path
from uuid import uuid4

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recordings import collect, offline_job, write
from rig import Rig, rows, small_job, task, timeless_rows, train
from toy_envs import ANY

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.api.training import check
from trouper.datasets import split
from trouper.datasets.reading import Dataset
from trouper.replay.shard import ReplayShard


@pytest.fixture
def cartpole():
    return collect("cartpole/random-v0", gym.make("CartPole-v1"), 6)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=6),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.integers(1, 2000),
)
def test_the_replay_holds_each_step_once_with_its_true_successor(monkeypatch, episodes, sizes, round_bytes):
    monkeypatch.setattr(split, "_BYTES_IN_A_ROUND", round_bytes)
    recorded, wanted = [], []
    for number, (length, terminated) in enumerate(episodes):
        seen = 100.0 * number + np.arange(length + 1)
        recorded.append((np.float32(seen)[:, None], np.arange(length) % 2 + 5, -seen[:-1], terminated))
        wanted += [(x, t % 2, -x, None if terminated and t == length - 1 else x + 1) for t, x in enumerate(seen[:-1])]
    name = write(f"x{uuid4().hex}-v0", ANY, spaces.Discrete(2, start=5), recorded)
    rig = Rig(offline_job("iql", name, rollout={"shards": sizes[0], "envs_per_shard": sizes[1]}))
    shard = ReplayShard(*rig.plan.replay_shards)
    for _ in range(rig.plan.dataset.rounds + 2):
        shard.add(None, *rig.collect())
    held = shard._ring.transitions(np.flatnonzero(shard._priorities.values), 1, 0.9)
    later = [x if discount else None for x, discount in zip(held.next_observations["obs"][:, 0], held.discounts)]  # noqa: B905
    assert sorted(zip(held.observations["obs"][:, 0], held.actions, held.rewards, later, strict=True)) == wanted


@pytest.mark.parametrize("form", ["hdf5", "arrow"])
def test_a_dataset_names_its_env_and_steps_count_updates(form, caplog):
    name = collect("pendulum-v0", gym.make("Pendulum-v1", g=3.0, max_episode_steps=20), 3, data_format=form)
    result = train(offline_job("iql", name, evaluation={"episodes": 2}))
    assert (result.env_steps, result.updates, result.episodes) == (200, 200, 0)
    env = yaml.safe_load(Path("run/job.yaml").read_text())["env"]
    assert (env["id"], env["kwargs"]) == ("Pendulum-v1", {"g": 3.0, "max_episode_steps": 20})
    assert (rows("run")[-1]["replay_size"], rows("run")[-1]["eval_length"]) == (60, 20)
    assert not caplog.records


def test_several_datasets_join_and_a_folder_is_found_beside_the_job(cartpole):
    more = collect("more-v0", gym.make("CartPole-v1"), 2)
    Path("project").mkdir()
    shutil.move(f"minari/{more}", "project/data")
    Path("project/job.json").write_text(json.dumps(offline_job("bc", [cartpole, "data"], replay={"shards": 2})))
    train("project/job.json")
    sizes = [json.loads(path.read_text())["total_steps"] for path in Path().glob("**/data/metadata.json")]
    assert (len(sizes), rows("run")[-1]["replay_size"]) == (2, sum(sizes))


@pytest.mark.parametrize(("name", "online"), [("bc", False), ("iql", True), ("dqn", True), ("sac", False)])
def test_a_resume_is_exact(cartpole, name, online, monkeypatch):
    monkeypatch.setattr(split, "_BYTES_IN_A_ROUND", 3000)
    job = offline_job(name, {"names": cartpole, "online": online}, {"lr": 1e-3}, steps=400)
    job["rollout"] = {"length": 25, **job.get("rollout", {})}
    straight = train(job, "straight")
    assert bool(straight.episodes) == online
    assert train(job, **{"stop.at_step": 100}).env_steps < 300
    resumed = trouper.resume("run", overrides={"stop": {}}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (straight.weights_sha256, True)
    assert timeless_rows("run")[-1] == timeless_rows("straight")[-1]


@pytest.mark.long
def test_any_number_of_actors_gives_the_same_weights(cartpole):
    job = offline_job("iql", {"names": cartpole, "online": True}, rollout={"shards": 2}, replay={"shards": 2})
    assert train(job, "ray", **{"resources.actors": 2}).weights_sha256 == train(job).weights_sha256


def test_ctrl_c_need_not_wait_for_the_whole_dataset(cartpole, monkeypatch):
    monkeypatch.setattr(split, "_BYTES_IN_A_ROUND", 1)
    read, original = set(), Dataset.episode

    def episode(self, index, spaces):
        if index and not read:
            signal.raise_signal(signal.SIGINT)
        read.update({index} - {0})
        return original(self, index, spaces)

    job = offline_job("bc", cartpole, rollout={"envs_per_shard": 1})
    with monkeypatch.context() as patched:
        patched.setattr(Dataset, "episode", episode)
        with pytest.raises(KeyboardInterrupt):
            train(job)
    assert read == {1}
    assert trouper.resume("run", progress=False).weights_sha256 == train(job, "straight").weights_sha256


@pytest.mark.parametrize("name", ["bc", "iql"])
@pytest.mark.parametrize(("form", "where"), [("nested", "info"), ("flat", "obs")])
def test_nested_spaces_and_masks_go_through_a_recording(name, form, where):
    env = task("Console", form=form, where=where, picture=True)
    train(small_job(env, steps=32), "teacher")
    evaluate_run("teacher", ["evaluation={episodes: 3, deterministic: false}"], dataset="console-v0")
    train(offline_job(name, "console-v0", {"batch_size": 4}, steps=8, rollout={"length": 2}))
    assert (
        evaluate_run("run", [f"env={json.dumps(env)}", "evaluation.episodes=2"]).episodes == 2
    )  # It checks each move.


def test_a_dataset_of_no_env_trains_and_says_what_needs_one():
    unbounded = spaces.Box(-np.inf, np.inf, (1,))
    seen = np.linspace(-1, 1, 41, dtype="f")[:, None]
    name = write("line-v0", ANY, unbounded, [(seen, 3 * seen[:-1], np.zeros(40), False)])
    train(offline_job("bc", name, {"lr": 1e-2}, steps=400))
    assert trouper.load_policy("run").act([0.5]) == pytest.approx([1.5], abs=0.1)
    with pytest.raises(trouper.JobError, match="name an env to play"):
        evaluate_run("run")
    with pytest.raises(trouper.JobError, match="evaluation needs the real env"):
        check(offline_job("bc", name, evaluation=True))


def test_actions_beyond_the_envs_bounds_are_clipped_with_a_warning(caplog):
    episode = np.zeros((5, 3), "f"), np.float32([[-1], [2], [50], [-9]]), np.zeros(4), False
    name = write("wide-v0", spaces.Box(-9, 9, (3,)), spaces.Box(-99, 99, (1,)), [episode])
    (fragment,) = Rig(offline_job("iql", name, env="Pendulum-v1")).collect()
    assert fragment.actions.ravel().tolist() == [-0.5, 1, 1, -1]
    assert "50% of the first episode's actions in wide-v0 lie outside" in caplog.text


def test_a_datasets_env_spec_imports_nothing(cartpole):
    Path("planted.py").write_text("open('imported', 'w')")
    metadata = json.loads((path := Path("minari", cartpole, "data/metadata.json")).read_text())
    for change in ({"entry_point": "planted:Env"}, {"id": "planted:CartPole-v1"}, {"kwargs": {"hook": "planted:f"}}):
        spec = json.dumps(json.loads(metadata["env_spec"]) | change)
        path.write_text(json.dumps(metadata | {"env_spec": spec, "eval_env_spec": spec}))
        assert yaml.safe_load(check(offline_job("bc", cartpole)))["env"]["source"] == "minari"
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "cartpole/randm-v0"}, "did you mean cartpole/random-v0"),
        ({"dataset": None, "env": "CartPole-v1"}, "bc copies a dataset's actions; name one"),
        ({"dataset": []}, "dataset"),
        ({"algorithm": "ppo"}, "ppo can't learn from a dataset"),
        ({"env": "Acrobot-v1"}, "cartpole/random-v0, episode 0"),
        ({"replay": {"capacity": 50}}, "the dataset needs"),
        ({"stop": {"mean_return": 1}}, "needs training episodes"),
        ({"dataset": {"names": "cartpole/random-v0", "online": True}}, "use iql"),
    ],
)
def test_a_bad_job_is_refused_with_its_cure(cartpole, changes, message):
    with pytest.raises(trouper.JobError, match=message):
        train(offline_job("bc", cartpole) | changes)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [(0, np.nan, "at step 1"), (1, 7, "its actions are not finite, or not those"), (2, np.inf, "the reward is inf")],
)
def test_a_bad_episode_is_named(column, value, message):
    episodes = [[np.zeros((4, 1), "f"), np.zeros(3, int), np.zeros(3), True] for _ in range(2)]
    episodes[1][column][1] = value
    with pytest.raises(trouper.RunError, match=f"bad-v0, episode 1.*{message}"):
        train(offline_job("bc", write("bad-v0", ANY, spaces.Discrete(2), episodes)))


def test_a_damaged_file_is_named(cartpole):
    Path("minari", cartpole, "data/main_data.hdf5").write_bytes(b"torn")
    with pytest.raises(trouper.JobError, match="can't be read"):
        train(offline_job("bc", cartpole))
