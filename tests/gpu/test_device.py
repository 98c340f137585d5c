"""The CUDA path, on a real GPU or a pretend one."""

import shutil
from contextlib import contextmanager
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu_jobs import CUDA, FROM_THE_HOST, JOBS, PPO, SMALL, on_policy
from rig import (
    KUHN,
    TENSOR_CARTPOLE,
    Rig,
    command,
    environment,
    rows,
    small_job,
    task,
    tensor,
    timeless_rows,
    toy,
    train,
)

import trouper
from trouper.devices.cuda import Cuda
from trouper.devices.opening import open_device
from trouper.devices.settings import DeviceSettings
from trouper.learner import replay_sources, sources
from trouper.learner.learner import Learner
from trouper.rollout import tensor_shard


@contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def replays(gpu, monkeypatch):
    """The graphs that have been replayed."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(graph) or replay(graph))
    return seen


def test_a_sync_and_a_mixture_of_devices_are_noticed(gpu):
    values = torch.ones(3, device=open_device(DeviceSettings("cuda")).place)
    for waits in (lambda: values.sum().item(), values.cpu, values.nonzero, lambda: values[values > 0]):
        with pytest.raises(RuntimeError), no_syncs():
            waits()
    with pytest.raises(RuntimeError, match="devices"):
        values + torch.ones(3)


@pytest.mark.parametrize(
    "job", [*JOBS.values(), *FROM_THE_HOST.values()], ids=[*JOBS, *(f"{n} from the host" for n in FROM_THE_HOST)]
)
def test_a_rollout_and_an_update_make_no_host_sync_and_mix_no_devices(gpu, job, monkeypatch):
    calls = []

    def forbid(owner, name):
        @wraps(method := getattr(owner, name))
        def guarded(*args):
            calls.append(name)
            with no_syncs():
                return method(*args)

        monkeypatch.setattr(owner, name, guarded)

    forbid(tensor_shard.TensorShard, "_roll_out")
    for source in (sources.RolloutSource, replay_sources.ReplayServiceSource, replay_sources.DeviceReplaySource):
        forbid(source, "learn")
    assert train(job, steps=48, **{"resources.graphs": False}).updates
    assert calls.count("learn") >= 3
    assert ("_roll_out" in calls) == (job in JOBS.values())
    assert "device: cuda" in Path("run/job.yaml").read_text()


@pytest.mark.parametrize("name", JOBS)
def test_graphs_equal_eager_and_a_resume_equals_both(replays, name):
    eager = train(JOBS[name], "eager", **{"resources.graphs": False})
    assert not replays
    assert train(JOBS[name], "graphs", **{"checkpoint.every_steps": 48}).weights_sha256 == eager.weights_sha256
    assert len(set(replays)) >= 2  # of the rollout and the update
    assert timeless_rows("graphs") == timeless_rows("eager")
    shutil.rmtree(max(Path("graphs/checkpoints").glob("step*")))
    resumed = trouper.resume("graphs", progress=False)
    assert (resumed.weights_sha256, resumed.exact, resumed.restarts) == (eager.weights_sha256, True, 1)


@pytest.mark.parametrize("name", FROM_THE_HOST)
def test_an_update_on_the_gpu_is_the_cpus(gpu, name):
    """These jobs' updates don't depend on the device's random numbers."""
    rigs = [
        Rig({**FROM_THE_HOST[name], "resources": {"actors": 0, "device": device, "precision": "fp32"}})
        for device in ("cpu", "cuda")
    ]
    for _ in range(4):
        fragments = rigs[0].collect()
        on_cpu, on_gpu = (rig.learn(fragments) for rig in rigs)
        assert on_gpu == pytest.approx(on_cpu, abs=1e-4, rel=1e-3)
    torch.testing.assert_close(*(rig.learner.weights().unpack() for rig in rigs), atol=1e-4, rtol=1e-3)


@pytest.mark.long
def test_a_gpu_checkpoint_opens_and_resumes_on_a_cpu(gpu):
    train(JOBS["sac"])
    assert trouper.load_policy("run").act(np.zeros(3)).shape == (1,)
    for words, status in ((["eval", "run"], 0), (["resume", "run", "steps=96"], 2)):
        assert (done := command(*words, env=environment(CUDA_VISIBLE_DEVICES=""))).returncode == status, done.stderr
    assert "set resources.device=cpu" in done.stderr
    resumed = trouper.resume("run", overrides={"steps": 96, "resources.device": "cpu"}, progress=False)
    assert resumed.updates == 20
    assert "resources.device went from cuda to cpu" in resumed.inexact_reasons[0]


def test_cpu_and_gpu_shards_of_different_sizes_feed_one_learner(gpu):
    groups = [
        {"count": 2, "envs": 3},
        {"envs": 2, "device": "cuda"},
        {"envs": 8, "device": "cuda", "env": TENSOR_CARTPOLE},
    ]
    job = small_job(
        "CartPole-v1",
        groups,
        length=4,
        steps=128,
        algorithm={"name": "impala", "minibatches": 2},
        network=SMALL,
        **CUDA,
    )
    assert train(job, "kept").weights_sha256 == train(job, **{"resources.colocate": False}).weights_sha256
    assert rows("run")[0]["env_steps"] == 64


def test_an_env_that_cannot_be_captured_runs_between_graphs_of_the_policy(replays):
    job = on_policy(tensor("lab"), PPO)
    assert train(job, "eager", **{"resources.graphs": False}).weights_sha256 == train(job).weights_sha256
    assert len(replays) == 19 + 19  # all but the first of the env steps, and of the gradient steps


@pytest.mark.parametrize("most", [32, 1])
def test_each_size_of_padding_gets_a_graph_and_too_many_are_dropped(replays, most, monkeypatch):
    monkeypatch.setattr("trouper.devices.graphs._MOST_GRAPHS", most)
    algorithm = {"name": "impala", "minibatches": 1}  # Every third round has 40 cuts, and the others have none.
    job = small_job(toy("Counter", length=6), 1, 40, 2, steps=720, algorithm=algorithm, network=SMALL, **CUDA)
    assert train(job, "eager", **{"resources.graphs": False}).weights_sha256 == train(job).weights_sha256
    assert (len(set(replays)), len(replays)) == ((2, 7) if most > 1 else (3, 3))


def test_a_lack_of_memory_names_the_keys_to_lower(gpu):
    with (
        pytest.raises(trouper.RunError, match=r"CUDA out of memory; lower rollout\."),
        open_device(DeviceSettings("cuda")).computing(),
    ):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")


def test_own_code_runs_on_the_device_and_resumes_exactly(gpu):
    job = on_policy("CartPole-v1", "own_code:Plain", {"encoder": "own_code:Unit"}, normalize={"observations": False})
    first = train(job, steps=32).weights_sha256
    resumed = trouper.resume("run", overrides={"steps": 80}, progress=False).weights_sha256
    assert first != resumed == train(job, "straight").weights_sha256


def test_a_failed_capture_names_the_switch(pretended):
    with pytest.raises(trouper.RunError, match=r"Peeking, shard 0.*host wait.*resources\.graphs=false"):
        train(on_policy(tensor("Peeking"), PPO))


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_no_trajectory_leaves_the_device_and_graphs_do_the_work(pretended, name):
    job = JOBS[name] | {"rollout": {"shards": 1, "envs_per_shard": 2048, "length": 4}, "steps": 3 * 8192}
    job |= (
        {"algorithm": job["algorithm"] | {"updates_per_step": 0.001}, "replay": {"save": False}}
        if name == "sac"
        else {}
    )
    moved = []
    for rounds in (3, 4):
        pretended.downloaded = pretended.replays = 0
        train(job, str(rounds), steps=rounds * 8192)
        moved.append((pretended.downloaded, pretended.replays))
    downloaded, replays = np.diff(moved, axis=0)[0]
    assert 0 < downloaded < 8192  # the weights, metrics and latest episodes: under a byte a step
    assert replays >= 2


def test_pixels_go_up_as_bytes_and_the_next_round_goes_up_while_the_device_is_busy(pretended, monkeypatch):
    job = on_policy(task("Console", picture=True), {"name": "impala", "minibatches": 1}, rollout={"lag": 1})
    expected, order = train(job, "idle").weights_sha256, []
    update, upload = sources.RolloutSource.learn, Cuda.upload
    monkeypatch.setattr(sources.RolloutSource, "learn", lambda *a: order.append("update") or update(*a))
    monkeypatch.setattr(Learner, "_read", lambda *a, read=Learner._read: order.append("wait") or read(*a))
    monkeypatch.setattr(Cuda, "upload", lambda *a: order.append("upload") or upload(*a))
    pretended.busy, pretended.uploaded = 100, []
    assert train(job).weights_sha256 == expected
    assert order[:7] == ["upload", *["update", "upload", "wait"] * 2]
    sizes = [size for _, size, overlapped in pretended.uploaded if overlapped]
    observations = Rig(job).collect()[0].observations
    assert max(sizes) < 2 * sum(values.nbytes for values in observations.values())


def test_a_league_keeps_its_average_policy_on_the_device_and_resumes(gpu):
    job = small_job(KUHN, 1, 4, 2, league={}, network=SMALL, steps=160, evaluation=False, **CUDA)
    train(job, **{"stop.at_step": 144})
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert resumed.weights_sha256 == train(job, "whole").weights_sha256
    assert "device: cuda" in Path("run/job.yaml").read_text()
