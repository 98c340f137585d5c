"""What a job gets on a machine with a GPU, and what it is told."""

import logging
from pathlib import Path

import pytest
import torch
from gpu_jobs import CUDA, PPO, on_policy
from pretend_cluster import Cluster
from rig import TENSOR_CARTPOLE, TENSOR_PENDULUM, small_job, summary, task, tensor, train

import trouper
from trouper.devices import settings
from trouper.service.scheduling.demand import demand_of
from trouper.spec.draft import Draft
from trouper.training.hardware import Capacity
from trouper.training.placement import place
from trouper.training.plan import make_plan

ONE_GPU = Capacity(8, 1, cluster=True)
SAC = {"env": "Pendulum-v1", "algorithm": "sac"}


def planned(job, capacity=ONE_GPU):
    return make_plan(Draft.of(job).job(), None, "check", capacity=capacity)


@pytest.mark.parametrize(
    ("job", "device", "share"),
    [
        ({"env": "CartPole-v1"}, "cpu", 0),
        ({"env": "Pendulum-v1"}, "cpu", 0),
        ({"env": TENSOR_CARTPOLE}, "cpu", 0),
        ({"env": "CartPole-v1", "resources": {"device": "cuda"}}, "cuda", 0.25),
        ({"env": "CartPole-v1", "network": {"hidden": [256, 256]}}, "cuda", 0.25),
        (SAC, "cuda", 0.25),
        (SAC | {"resources": {"gpu_share": 0.5}}, "cuda", 0.5),
        (SAC | {"network": {"hidden": [1024, 1024]}}, "cuda", 1),
        (SAC | {"network": {"body": "residual", "hidden": [512]}}, "cuda", 1),
        ({"env": "CartPole-v1", "algorithm": "own_code:Plain"}, "cuda", 1),
        ({"env": task("Spot", shape=[84, 84, 3])}, "cuda", 1),
        ({"env": TENSOR_CARTPOLE, "rollout": {"envs_per_shard": 4096}}, "cuda", 1),
        ({"env": tensor("lab")}, "cuda", 1),
    ],
)
def test_the_device_and_its_share_follow_the_jobs_size(job, device, share):
    plan = planned(job)
    assert (plan.job.resources.device, place(plan, ONE_GPU).learner_gpus) == (device, share)
    assert plan.job.resources.precision == ("tf32" if share else "fp32")
    demand = demand_of(plan.job)
    assert demand.gpus * demand.gpu_share == share


def test_the_inference_server_shares_the_learners_gpu_or_takes_a_spare_one():
    job = {"env": "CartPole-v1", "rollout": {"inference": "central"}}
    shares = [place(planned(job, own), own) for own in (ONE_GPU, Capacity(8, 2, cluster=True))]
    assert [(own.learner_gpus, own.server_gpus, any(own.actor_gpus)) for own in shares] == [(0.51, 0.49, 0), (1, 1, 0)]
    assert demand_of(planned(job | {"resources": {"gpu_share": 0.25}}).job).gpu_share == 1


def test_four_small_jobs_share_one_gpu_and_leave_the_other_whole():
    cluster = Cluster(cpus=99, gpus=2)
    small, large = (demand_of(planned(job).job) for job in (SAC, SAC | {"network": {"hidden": [1024, 1024]}}))
    *jobs, last = (cluster.submit(**dict(demand)) for demand in (small, small, large, small, small, small))
    assert [cluster[job].lease.grant.gpus for job in jobs] == [(0,), (0,), (1,), (0,), (0,)]
    assert "0 of 2 free" in cluster[last].reason


@pytest.mark.parametrize(
    ("algorithm", "gpus", "expected"),
    [("ppo", 1, {"gpus": 0, "gpu_share": 1}), ("sac", 1, {"gpus": 1, "gpu_share": 0.25}), ("sac", 0, {})],
)
def test_the_job_service_books_what_a_jobs_trial_found(algorithm, gpus, expected, monkeypatch):
    from trouper.service.jobs.trial import try_job

    monkeypatch.setattr(logging.getLogger("trouper"), "handlers", [])
    found = try_job(f"env: Pendulum-v1\nalgorithm: {algorithm}", None, {}, {"cpus": 8, "gpus": gpus}, False)
    assert {key: value for key, value in found["demand"].items() if "gpu" in key} == expected


def test_a_sweep_runs_small_trials_side_by_side_on_one_gpu(monkeypatch):
    from trouper.sweep import local

    monkeypatch.setattr(local, "usable_gpus", lambda: 1)
    monkeypatch.setattr(local, "usable_cpus", lambda: 64)
    monkeypatch.setattr(local, "usable_memory", lambda: 2**40)
    monkeypatch.setattr(local, "_measure", lambda draft: demand_of(planned(draft.job()).job))
    monkeypatch.setattr(local, "_launch", lambda *args: None)
    for job, expected in (({"env": "CartPole-v1"}, 8), (SAC, 4), ({"env": tensor("lab")}, 1)):
        executor, started = local.LocalExecutor(Path(), None), 0
        while started < 8 and executor.has_room(Draft.of(job)):
            executor.start(type("Trial", (), {"name": str(started := started + 1)}), Draft.of(job), None)
        assert started == expected


@pytest.mark.parametrize(
    ("driver", "version", "capability", "reason"),
    [
        (None, "13.0", (9, 0), "LD_LIBRARY_PATH=/usr/local/nvidia/lib64"),
        (12, "13.0", None, "upgrade the driver to 580"),
        (13, None, None, "built without CUDA"),
        (13, "13.0", (6, 1), "too old"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(
    pretended, monkeypatch, caplog, driver, version, capability, reason
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(settings, "_DEVICE_FILE", Path())
    monkeypatch.setattr(settings, "_driver_version", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    assert planned({"env": "CartPole-v1"}, None).job.resources.device == "cpu"
    assert not caplog.text
    assert planned(SAC, None).job.resources.device == "cpu"
    assert reason in caplog.text
    with pytest.raises(trouper.JobError, match=reason):
        planned(SAC | CUDA, None)


def test_thousands_of_envs_share_the_updates_of_64_and_are_saved_seldom():
    job = {"env": TENSOR_PENDULUM, "algorithm": "sac", "rollout": {"envs_per_shard": 4096}}
    plan = planned(job)
    assert plan.job.algorithm.updates_per_step * plan.round_steps == 64 * plan.job.rollout.length
    assert plan.job.checkpoint.every_steps * plan.job.algorithm.updates_per_step >= 100_000
    assert planned(job | {"algorithm": {"name": "sac", "updates_per_step": 1}}).job.algorithm.updates_per_step == 1
    assert planned(job | {"rollout": {"envs_per_shard": 64}}).job.algorithm.updates_per_step == 1


@pytest.mark.parametrize(("mode", "is_exact"), [("linear", False), ("nearest", True)])
def test_an_encoder_that_would_not_repeat_on_a_gpu_makes_the_run_inexact(mode, is_exact):
    job = {"env": "CartPole-v1", "network": {"encoder": "own_networks:Resizing", "encoder_kwargs": {"mode": mode}}}
    assert ["upsample_linear1d_backward" in reason for reason in planned(job).inexact] == [True] * (not is_exact)
    assert not planned(job, Capacity(8, 0)).inexact


@pytest.mark.parametrize("library", ["warp", "jax"])
def test_so_does_a_simulator_on_warp_or_xla(gpu, library):
    Path("simulator.py").write_text(f"from tensor_envs import Counter\n\n\ndef unused():\n    import {library}\n")
    job = on_policy({"factory": "simulator:Counter", "batched": True}, PPO) | {"steps": 16}
    assert "Warp, whose sums don't repeat on a GPU" in train(job).inexact_reasons[0]
    assert train(job, "on the cpu", **{"resources.device": "cpu"}).exact


def test_an_encoder_with_an_rnn_can_be_differentiated_and_has_no_dropout(gpu):
    assert train(on_policy("CartPole-v1", PPO, {"encoder": "own_networks:Reading"}), steps=32).exact


@pytest.mark.parametrize(("body", "has_graphs"), [("Gated", True), ("Checking", False)])
def test_a_rollout_keeps_its_graph_with_a_network_that_can_be_captured(pretended, body, has_graphs):
    job = on_policy(TENSOR_CARTPOLE, PPO, {"body": f"own_networks:{body}"})
    assert train(job).weights_sha256 == train(job, "eager", **{"resources.graphs": False}).weights_sha256
    assert pretended.replays == 4 * has_graphs
    assert "graphs: rollouts" in Path("run/job.yaml").read_text()


@pytest.mark.parametrize(("weight", "graphs"), [(0, "true"), (1, "rollouts")])
def test_a_symmetry_runs_outside_the_graphs(gpu, weight, graphs):
    assert train(on_policy(tensor("lab"), PPO | {"symmetry": "tensor_envs:Mirror", "mirror_weight": weight})).updates
    assert f"graphs: {graphs}" in Path("run/job.yaml").read_text()


def test_central_inference_is_a_graph_that_gives_the_bits_of_eager_calls(gpu):
    job = small_job("CartPole-v1", 3, 2, 4, steps=72, algorithm="impala", rollout={"inference": "central"}, **CUDA)
    assert train(job).weights_sha256 == train(job, "eager", **{"resources.graphs": False}).weights_sha256


def test_a_cuda_error_in_one_process_ends_the_run_and_a_resume_goes_on(gpu, monkeypatch):
    from trouper.algorithms.ppo import Ppo

    def fail(*args):
        raise torch.AcceleratorError("CUDA error: unspecified launch failure\nCompile with ...")

    job = on_policy("CartPole-v1", PPO)
    with monkeypatch.context() as patch:
        patch.setattr(Ppo, "update", fail)
        with pytest.raises(trouper.RunError, match=r"the GPU failed: CUDA error: .*failure\. .*trouper resume"):
            train(job)
    assert summary("run")["restarts"] == 0
    assert trouper.resume("run", progress=False).weights_sha256 == train(job, "calm").weights_sha256


@pytest.mark.long
def test_a_cuda_error_on_ray_takes_the_run_back_to_its_checkpoint():
    Path("flaky.py").write_text(
        "import os, torch\n"
        "from trouper import Rollout\n"
        "from trouper.algorithms.ppo import Ppo\n"
        "class Flaky(Ppo):\n"
        "    def update(self, rollout):\n"
        "        if rollout.env_steps > 100 and not os.path.exists('failed'):\n"
        "            open('failed', 'w').close()\n"
        "            raise torch.AcceleratorError('CUDA error: uncorrectable ECC error encountered')\n"
        "        return super().update(rollout)\n"
    )
    job = small_job("CartPole-v1", algorithm="flaky:Flaky", checkpoint={"every_steps": 64})
    result = train(job, **{"resources.actors": 1})
    assert (result.restarts, result.exact, result.weights_sha256) == (1, True, train(job, "calm").weights_sha256)
