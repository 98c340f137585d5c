"""What a round may cost on a GPU, in waits and in memory, and that the pretend GPU would notice more."""

import inspect
import re
from pathlib import Path

import every_algorithm
import pretend_streams
import pytest
import torch
from gpu_jobs import CUDA, FROM_THE_HOST, JOBS, PPO, on_policy
from rig import replay_job, small_job, task, tensor, train
from team_jobs import TEAM_JOBS

import trouper
from trouper.algorithms.configs import ALGORITHMS
from trouper.devices.cuda import Cuda
from trouper.devices.opening import open_device
from trouper.devices.settings import DeviceSettings
from trouper.training.orders import FixedOrder

WAITS_ON_STREAMS = [
    (path.name, number)
    for path in sorted(Path(trouper.__file__).parent.rglob("*.py"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"\.(wait_stream|record_stream)\(", line)
]
OTHER_JOBS = {
    **{name: every_algorithm.JOBS[name] for name in ("cql", "td3_bc", "dt", "distill", "entities", "recurrent sac")},
    **{name: every_algorithm.offline(name) for name in ("bc", "iql")},
    **{name: TEAM_JOBS[name] for name in ("vdn", "qmix", "maddpg")},
    "nature cnn": small_job(task("Spot", shape=[36, 36, 3]), algorithm={"epochs": 1, "minibatches": 1}),
    "resnet": small_job(task("Spot", shape=[16, 16, 3]), algorithm="impala", network={"encoder": "resnet"}),
}


@pytest.fixture
def rounds(pretended, monkeypatch):
    """Each round's waits for the device, and its blocking uploads."""
    found, run_round = [], FixedOrder.run_round

    def counting(order):
        waits, pretended.uploaded = pretended.waits, []
        report = run_round(order)
        found.append((pretended.waits - waits, sum(size for _, size, _ in pretended.uploaded)))
        return report

    monkeypatch.setattr(FixedOrder, "run_round", counting)
    return found


def test_every_built_in_algorithm_has_a_job_here():
    algorithms = [job.get("algorithm", {}) for job in (*JOBS.values(), *OTHER_JOBS.values())]
    assert {own if isinstance(own, str) else own.get("name", "ppo") for own in algorithms} == set(ALGORITHMS)


@pytest.mark.parametrize("name", JOBS)
def test_a_round_of_a_resident_shard_waits_twice_and_uploads_no_weights(rounds, name):
    train(JOBS[name], steps=64, **{"resources.graphs": False, "tracking.info": True})
    waits, uploaded = zip(*rounds[2:], strict=True)
    assert max(waits) == 2
    assert max(uploaded) < 256 or name == "noisy dqn"  # whose noisy weights are drawn on the host


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_so_does_one_that_replays_graphs(rounds, name):
    train(JOBS[name], steps=128)
    assert [waits for waits, _ in rounds[-3:]] == [2] * 3


@pytest.mark.long_after_the_first
@pytest.mark.parametrize("name", [*OTHER_JOBS, *(f"{name} from the host" for name in FROM_THE_HOST)])
def test_a_learner_that_is_fed_from_the_host_waits_once_for_each_thing_that_it_sends_back(rounds, name, monkeypatch):
    job = OTHER_JOBS.get(name) or FROM_THE_HOST[name.split()[0]]
    if "dataset" in job or name == "distill":
        every_algorithm.prepared("cql" if "dataset" in job else name, monkeypatch)
    rounds.clear()
    assert train(job | CUDA, steps=96, **{"resources.graphs": False}).updates
    assert 1 <= rounds[-1][0] <= 2  # the weights with the metrics, and any priorities


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("shards", "envs"), [(1, 256), (2, 128)])
def test_a_round_of_ppo_peaks_below_three_times_its_observations(pretended, graphs, shards, envs):
    job = small_job(tensor("Broad", width=512), shards, envs, 32, algorithm={"epochs": 1}, network={"hidden": [8]})
    train(job | CUDA, steps=3 * 256 * 32, **{"resources.graphs": graphs})
    assert 2 < pretended.peak / (256 * 32 * 512 * 4) < 3


@pytest.mark.parametrize("env", [tensor("Broad", width=3), tensor("Arcade"), tensor("Counter", mode="NEXT_STEP")])
def test_a_round_in_parts_is_the_same_round(env, monkeypatch):
    job = small_job(env, 2, 4, 20, algorithm={"epochs": 2}, steps=320, tracking={"info": True})
    whole = train(job, "whole")
    for module in ("rollout.tensor_shard", "batches.rollout", "networks.moments"):
        monkeypatch.setattr(f"trouper.{module}.LARGE_BYTES", 0)
    in_parts = train(job)
    weights = (trouper.load_policy(run).saved.weights.unpack() for run in ("whole", "run"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
    assert in_parts.mean_return == pytest.approx(whole.mean_return)


@pytest.mark.parametrize("place", WAITS_ON_STREAMS, ids=str)
def test_leaving_out_any_wait_between_streams_is_a_race(pretended, place, monkeypatch):
    def unless_called_there(method):
        def call(*args):
            caller = inspect.currentframe().f_back
            return None if (Path(caller.f_code.co_filename).name, caller.f_lineno) == place else method(*args)

        return call

    import pretend_gpu

    for owner, name in ((pretend_streams.Stream, "wait_stream"), (pretend_gpu.OnGpu, "record_stream")):
        monkeypatch.setattr(owner, name, unless_called_there(getattr(owner, name)))
    with pytest.raises(RuntimeError, match="races with a kernel"):
        train(replay_job("sac", "Pendulum-v1", steps=64, **CUDA))


def test_refilling_pinned_memory_before_its_copy_is_a_race(pretended, monkeypatch):
    device, arrays = open_device(DeviceSettings("cuda")), torch.ones(3).numpy()
    for _ in range(3):
        device.upload(arrays)
    monkeypatch.setattr(pretend_streams.Event, "synchronize", lambda event: None)
    with pytest.raises(RuntimeError, match="pinned memory"):
        device.upload(arrays)


def test_a_download_holds_garbage_until_the_host_has_waited(pretended):
    arriving = torch.ones(3, device=Cuda.place).to("cpu", non_blocking=True)
    assert arriving.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert arriving.tolist() == [1, 1, 1]


def test_an_operator_that_would_not_repeat_or_is_unknown_is_refused(pretended):
    values, places = torch.ones(3, device=Cuda.place), torch.zeros(3, dtype=torch.int64, device=Cuda.place)
    for call, reason in (
        (lambda: values.cumsum(0), "any order"),
        (lambda: values.index_add(0, places, values), "any order"),
        (lambda: values.scatter_add(0, places, values), "any order"),
        (values.histc, "allow-list"),
    ):
        with pytest.raises(RuntimeError, match=reason):
            call()


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_recurrent_update_uses_the_fused_cell_which_computes_the_same(gpu, kind, monkeypatch):
    from trouper.networks.cores import GatedCore

    core, calls, cell = GatedCore(kind, 3, 4), [], getattr(torch, f"{kind}_cell")
    x, state = torch.randn(5, 3), torch.randn(5, core.width)
    expected = core.step(x, state)
    monkeypatch.setattr(torch, f"{kind}_cell", lambda *args: calls.append(1) or cell(*args))
    found = core.to(Cuda.place).step(x.to(Cuda.place), state.to(Cuda.place))
    torch.testing.assert_close([own.cpu() for own in found], list(expected), atol=2e-3, rtol=0)
    assert calls


def test_several_agents_of_a_tensor_env_act_on_its_device(pretended, monkeypatch):
    from trouper.networks.torch_policy import TorchPolicy

    places, advance = set(), TorchPolicy._advance
    monkeypatch.setattr(TorchPolicy, "_advance", lambda *args: places.add(args[2].device) or advance(*args))
    assert train(on_policy({"source": "tensor", "id": "Pong-v0"}, PPO), steps=32).updates
    assert places == {Cuda.place}
