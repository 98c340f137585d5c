import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from rig import MODES, rows, small_job, summary, toy, train, write_job
from safetensors.numpy import load_file

import trouper
from trouper.api.evaluation import evaluate_run
from trouper.training.counters import Counters


def test_the_resolved_job_repeats_the_run_and_a_seed_changes_it():
    job = small_job("Pendulum", resources={"actors": 0, "threads": "auto"}, rollout={"shards": "auto"})
    first = train(job)
    with open("run/job.yaml") as file:
        resolved = yaml.safe_load(file)
    assert (resolved["env"]["id"], resolved["resources"]["device"]) == ("Pendulum-v1", "cpu")
    assert "auto" not in (resolved["rollout"]["shards"], resolved["resources"]["threads"])
    assert train("run/job.yaml", "again").weights_sha256 == first.weights_sha256
    assert train("run/job.yaml", "other", seed=1).weights_sha256 != first.weights_sha256


@pytest.mark.parametrize("mode", [None, "NEXT_STEP"])
@pytest.mark.parametrize("source", ["own", "numpy", "history"])
def test_an_env_that_draws_from_a_global_generator_is_pointed_out_at_the_start(mode, source, caplog):
    train(small_job(toy("Wanderer", mode, source=source), steps=1))
    assert ("can't be resumed exactly" in caplog.text) == (source == "numpy")


def test_an_env_that_samples_its_own_spaces_repeats():
    job = small_job(toy("Wanderer", source="space"))
    assert train(job).weights_sha256 == train(job, "again").weights_sha256


def test_the_default_minibatches_give_way_to_a_tiny_rollout():
    assert train(small_job(toy("Counter"), shards=1, envs=3, steps=1, algorithm="impala")).updates == 3


def test_each_job_in_a_process_gets_the_modules_beside_it_even_if_it_was_copied():
    for reward in (1, 100):
        Path(f"{reward}").mkdir()
        Path(f"{reward}/twin_rewards.py").write_text(f"REWARD = {reward}")
        Path(f"{reward}/twin.py").write_text(
            "import toy_envs, twin_rewards\ndef make(): return toy_envs.Counter(length=1, reward=twin_rewards.REWARD)"
        )
    assert train(write_job(small_job({"factory": "twin:make"}), "1/job.json"), "first").mean_return == 1
    assert train(shutil.copy("first/job.yaml", "100"), "second").mean_return == 100
    assert trouper.resume("first", overrides={"steps": 512}, progress=False).mean_return == 1


def test_watching_a_run_does_not_change_it():
    job = small_job(toy("Wanderer", source="numpy"), algorithm="impala")
    watched = {"evaluation": {"every_steps": 32}, "checkpoint": {"every_steps": 32}, "tracking": {"info": True}}
    assert train(job | watched).weights_sha256 == train(job, "alone").weights_sha256


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_fixed_order_collects_round_k_with_version_k_minus_lag(lag):
    train(small_job(toy("Counter"), algorithm="impala", rollout={"lag": lag}))
    assert [(row["policy_lag"], row["policy_lag_max"]) for row in rows("run")] == [(min(k, lag),) * 2 for k in range(8)]


@pytest.mark.parametrize("lag", [0, 1, 4])
def test_arrival_order_keeps_its_bound_resumes_and_says_that_it_is_not_exact(lag):
    train(small_job(toy("Counter", length=4), algorithm="impala", rollout={"order": "arrival", "lag": lag}))
    result = trouper.resume("run", overrides={"steps": 512}, progress=False)
    assert min(lag, 1) <= max(row["policy_lag_max"] for row in rows("run")) <= lag
    assert (result.exact, result.episodes) == (False, result.env_steps // 4)


def test_stopping_on_return_waits_for_100_episodes():
    result = train(small_job(toy("Counter", length=4), steps=10**6, stop={"mean_return": 4}))
    assert (result.reason, result.episodes) == ("mean_return", 104)


def test_stopping_on_time():
    assert train(small_job(toy("Counter"), steps=10**9, stop={"minutes": 1e-9})).reason == "minutes"


def test_rows_thin_out_as_a_run_grows():
    due = [rounds for rounds in range(1, 102_400) if Counters(rounds=rounds).row_is_due]
    assert due[:200] == list(range(1, 201))
    assert len(due) == 1099


def test_the_best_evaluation_is_kept_past_the_limit_and_can_be_loaded():
    result = train(
        small_job(
            toy("Fading") | {"isolated": False}, evaluation={"every_steps": 64, "episodes": 5}, checkpoint={"keep": 1}
        )
    )
    assert [row["env_steps"] for row in rows("run") if "eval_return" in row] == [64, 128, 192, 256]
    assert [int(path.name[5:]) for path in sorted(result.path.glob("checkpoints/*"))] == [64, 256]
    best, same, final = (trouper.load_policy("run", checkpoint=which).value([0]) for which in ("best", 64, None))
    assert best == same != final
    assert evaluate_run("run", (), "best").episodes == 5


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize(
    ("fault", "at", "message"),
    [
        ("reward", 41, "reward is non-finite"),
        ("huge", 41, "reward is non-finite"),
        ("observation", 41, ": observation is non-finite"),
        ("observation", 45, "final observation is non-finite"),
        ("raise", 41, "(?s)toy_envs.py.*ZeroDivisionError: the simulator broke"),
    ],
)
def test_a_fault_stops_the_run_by_name_and_leaves_clean_checkpoints(mode, fault, at, message):
    with pytest.raises(trouper.RunError, match=r"toy_envs:\w+, shard 0, step \d+") as caught:
        train(small_job(toy("Faulty", mode, fault=fault, at=at), checkpoint={"every_steps": 32}))
    assert caught.match(message)
    assert summary("run")["status"] == "failed"
    files = list(Path("run").glob("checkpoints/*/*.safetensors"))
    assert files
    assert all(np.isfinite(array).all() for file in files for array in load_file(file).values())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": "cartpole-v1"}, "did you mean CartPole-v1"),
        ({"env": "no_such_module:X-v0"}, "no module 'no_such_module'"),
        ({"env": toy("Countr")}, "did you mean Counter"),
        ({"env": toy("Counter", lenght=3)}, "unexpected keyword argument 'lenght'"),
        ({"env": {"id": "CartPole-v1", "kwargs": {"g": 1}}}, "unexpected keyword argument 'g'"),
        ({"env": toy("Faulty", fault="old_gym", at=1)}, "must return .observation, reward, terminated"),
        ({"env": toy("Faulty", fault="shape", at=1)}, r"shape \(2,\), but its space declares \(1,\)"),
        ({"env": toy("Strict", actions="text")}, "use Box, Discrete"),
        ({"env": {"factory": "builtins:dict"}}, "must return a gymnasium.Env"),
        ({"algorithm": {"minibatches": 33}}, "only 32 steps"),
        ({"algorithm": {"name": "impala", "minibatches": 5}}, "only 4 envs"),
        ({"rollout": {"shards": 4096, "length": 2**20, "envs_per_shard": 64}}, "GiB"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_anything_is_written(keys, message, tmp_path):
    with pytest.raises(trouper.JobError, match=message):
        train(small_job("CartPole-v1") | keys)
    assert not list(tmp_path.iterdir())
