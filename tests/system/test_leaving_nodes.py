import subprocess
import sys
from pathlib import Path

import pytest
from rig import HELPERS, environment, rows, small_job, summary, timeless_rows, toy, train, write_job


@pytest.mark.long
def test_nodes_that_get_sigterm_hand_their_workers_over_and_no_step_is_lost(program):
    closed = [program("unshare"), "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*closed, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    job = small_job(toy("Held"), 3, length=4, steps=20_000, rollout={"lag": 1}, checkpoint={"every_steps": 120})
    job["algorithm"] = {"epochs": 1, "minibatches": 1}
    expected = train(job, "calm").weights_sha256
    write_job({**job, "resources": {"actors": 3}})
    Path("slow").touch()
    script = f'{program("ip")} link set lo up && hostname localhost && "$@"'
    words = [*closed, "sh", "-c", script, "-", sys.executable, HELPERS / "leaving_nodes.py"]
    done = subprocess.run(words, env=environment(), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    found, kinds = summary("run"), [event["event"] for event in rows("run", "events")]
    assert (found["weights_sha256"], found["exact"], found["restarts"]) == (expected, True, 0), done.stderr
    assert (kinds.index("moved") < kinds.index("evacuated"), kinds.count("evacuated")) == (True, 1)
    assert timeless_rows("run") == timeless_rows("calm")
