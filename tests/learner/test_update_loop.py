"""A series of updates in one call, against the same updates one at a time."""

import pytest
from rig import replay_job, timeless_rows, train

from trouper.accel import compiling, program
from trouper.learner import update_loop


@pytest.mark.parametrize(
    ("name", "env", "keys"),
    [
        ("sac", "Pendulum-v1", {"network": {"hidden": [128, 128]}, "algorithm": {"target_interval": 3}}),
        ("td3", "Pendulum-v1", {"replay": {"prioritized": True}}),
        (
            "dqn",
            "CartPole-v1",
            {"replay": {"prioritized": True, "on_device": True}, "algorithm": {"target_interval": 7}},
        ),
        ("own_algorithms:SometimesNoisy", "Pendulum-v1", {"replay": {"prioritized": True}}),
    ],
)
def test_it_gives_the_same_weights_and_metrics_on_one_thread_or_two(name, env, keys, monkeypatch):
    job, lengths, replay_series = replay_job(name, env, length=20, steps=300, **keys), [], update_loop.replay_series
    monkeypatch.setattr(update_loop, "replay_series", lambda *a: lengths.append(len(a[0])) or replay_series(*a))
    monkeypatch.setattr(program, "_STARTING_SECONDS", 0)
    hashes = set()
    for cpus in (1, 2):
        monkeypatch.setattr(compiling, "usable_cpus", lambda cpus=cpus: cpus)
        hashes.add(train(job, f"{cpus}").weights_sha256)
    assert max(lengths) > 1
    monkeypatch.setattr(compiling.Compiled, "recordings_ahead", lambda *_: ())
    assert hashes == {train(job, "singly").weights_sha256}
    assert timeless_rows("1") == timeless_rows("2") == timeless_rows("singly")


@pytest.mark.parametrize(("name", "kernels"), [("Numbering", True), *(("CompiledNumbering", k) for k in (True, False))])
def test_a_metric_counts_as_it_was_when_it_was_returned(name, kernels):
    train(replay_job(f"own_algorithms:{name}", "Pendulum-v1", steps=64), **{"resources.kernels": kernels})
    last = timeless_rows("run")[-1]
    assert last["number"] == (1 + last["updates"]) / 2 > 1
