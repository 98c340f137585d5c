import pytest
import torch
from rig import Rig, rows, small_job, toy, train

from trouper.accel import compiling, scheduling
from trouper.algorithms.ppo import adapt_rate
from trouper.api.training import check
from trouper.batches.sampler import _order


def test_a_cpu_shuffles_as_a_gpu_would():
    keys = torch.rand(2, 3, 20_000, generator=torch.Generator().manual_seed(0))  # enough for some ties
    assert torch.equal(_order(keys), keys.argsort(dim=-1, stable=True))


@pytest.mark.parametrize(
    ("lr", "kl", "expected"),
    [(3e-4, 0.017, 2e-4), (3e-4, 0.003, 4.5e-4), (3e-4, 0.01, 3e-4), (9e-3, 0, 1e-2), (1e-6, 1, 1e-6)],
)
def test_the_adaptive_rule(lr, kl, expected):
    assert adapt_rate(torch.tensor(lr), torch.tensor(kl), 0.008).item() == pytest.approx(expected)


@pytest.mark.parametrize(("wanted", "factor"), [(1e-12, 1.5**-3), (10, 1.5**3)])
def test_the_rate_adapts_after_each_epoch(wanted, factor):
    rig = Rig(small_job("CartPole-v1", algorithm={"lr": 1e-3, "epochs": 3, "adaptive_kl": wanted}))
    assert rig.learn()["lr"] == pytest.approx(1e-3 * factor)


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 16), (100, 16), (1e-12, 1)])
def test_early_stop(target_kl, updates):
    job = small_job("CartPole-v1", steps=1, algorithm={"epochs": 4, "minibatches": 4, "target_kl": target_kl})
    assert train(job).updates == updates


@pytest.mark.parametrize("algorithm", [{"epochs": 2}, {"name": "impala"}, {"name": "sac", "updates_per_step": 0.01}])
def test_a_second_thread_does_not_change_the_result(algorithm, monkeypatch):
    job, hashes, plans = small_job("Pendulum-v1", envs=16, length=128, steps=8000, algorithm=algorithm), set(), []
    monkeypatch.setattr(scheduling, "_LONG_SECONDS", 1e-5)
    monkeypatch.setattr(scheduling, "_WAKING_SECONDS", 0)
    monkeypatch.setattr(
        "trouper.accel.program.two_threads", lambda own: plans.append(scheduling.two_threads(own)) or plans[-1]
    )
    for cpus in (1, 2):
        monkeypatch.setattr(compiling, "usable_cpus", lambda cpus=cpus: cpus)
        hashes.add(train(job, f"{cpus}").weights_sha256)
        assert any(plans) == (cpus == 2)
    assert len(hashes) == 1


def test_195_samples_split_into_4_minibatches():
    job = small_job(toy("Counter"), 1, 3, 65, steps=195, algorithm={"epochs": 2, "minibatches": 4})
    result = train(job)
    assert (result.env_steps, result.updates) == (195, 8)


@pytest.mark.parametrize("name", ["ppo", "impala"])
@pytest.mark.parametrize(
    ("more", "expected"),
    [({}, [4, 3, 2, 1]), ({"steps": 64}, [4, 2, 0, 0]), ({"shape": "cosine"}, [4, 3.41421, 2, 0.585786])],
)
def test_schedules_follow_env_steps(name, more, expected):
    train(small_job(toy("Counter"), steps=128, algorithm={"name": name, "lr": {"start": 4e-4, "end": 0, **more}}))
    assert [row["lr"] * 1e4 for row in rows("run")] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("env", "lr"), [("MinAtar/Breakout-v1", 1e-3), ("ALE/Pong-v5", 5e-4)])
def test_only_a_large_picture_lowers_the_default_rate(env, lr):
    assert f"  lr: {lr}\n" in check({"env": env, "rollout": {"shards": 1, "envs_per_shard": 1}})
