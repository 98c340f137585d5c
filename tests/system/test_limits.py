"""What a run holds stays bounded, and a run that must wait says why."""

import subprocess
import sys

import pytest
from rig import HELPERS, ROOT, TROUPER, environment, rows, small_job, summary, toy, wait_until, write_job

from trouper.runtime.embedded import embedded_head


@pytest.mark.skipif(sys.platform != "linux", reason="it reads proportional set sizes")
@pytest.mark.parametrize("order", ["fixed", "arrival"])
@pytest.mark.long
def test_many_one_step_episodes_and_a_slow_learner_leave_memory_flat_and_spill_nothing(order, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from soak import watch

    keys = {"algorithm": {"name": "own_code:Dawdler"}, "rollout": {"order": order, "lag": 2}, "steps": 100_000}
    job = small_job(toy("Wide"), envs=8, length=32, module_paths=[str(HELPERS)], **keys)
    run = watch(f"{write_job(job)} resources.actors=2", pause=0.2, with_libraries=False)
    assert run.summary["episodes"] >= 100_000
    assert run.spilled == 0
    assert max(row["policy_lag_max"] for row in run.rows) == 2
    # The observations come to 400 MB.
    assert run.median(0.8, 0.9) - run.median(0.5, 0.6) < 20, run.megabytes


@pytest.mark.long
def test_a_run_whose_cpus_are_taken_says_so_and_goes_on_once_they_are_free():
    job = write_job(small_job(toy("Counter"), resources={"actors": 1}))
    with embedded_head(workers=2, gpus=0, bytes_in_flight=0) as head:
        options = {"env": environment(RAY_AUTH_TOKEN=head.token), "stderr": subprocess.PIPE, "text": True}
        train = [*TROUPER, "train", job, "--ray", head.address()]
        with subprocess.Popen([*train, "steps=1e9", "--out", "first"], **options) as first:
            try:
                wait_until(lambda: rows("first"))
                second = subprocess.Popen([*train, "--out", "second"], **options)
                warning = next(line for line in second.stderr if "waiting" in line)
            finally:
                first.terminate()
        second.communicate(timeout=120)
    assert "the cluster has 2 CPUs" in warning
    assert summary("second")["status"] == "succeeded"
