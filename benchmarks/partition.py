"""Cuts one of three Ray nodes off in mid-job, and fails unless the job ends as an undisturbed one does.

Each node has a network namespace of its own, and none has a route out. It needs Linux, root and iproute2.
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chaos import JOBS, SMALL, outcome, rows

HEAD = "10.77.0.1"
QUICK_CHECKS = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}
_PATIENCE_SECONDS = 400


def run(words: str) -> None:
    subprocess.run(words.split(), check=True)


def await_(what: str, condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting for {what}")
        time.sleep(0.1)


class Node:
    """It has its own network, name and folder for Ray."""

    def __init__(self, number: int, folder: Path) -> None:
        self.address, self._link, self._folder = f"10.77.0.{number}", f"link{number}", folder
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        assert holder.stdout is not None
        holder.stdout.readline()
        self._enter = f"nsenter --net --mount --uts --wd={folder} --target {holder.pid}"
        run(f"ip link add {self._link} up master switch type veth peer name eth0 netns {holder.pid}")
        for words in (f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            run(f"{self._enter} ip {words}")
        run(f"{self._enter} hostname {self.address}")
        run(f"{self._enter} mount -t tmpfs none {folder}/ray")

    def start_ray(self) -> None:
        role = (
            "--head --include-dashboard=false --num-cpus=0"
            if self.address == HEAD
            else f"--address={HEAD}:6379 --num-cpus=2"
        )
        words = f"-m ray.scripts.scripts start {role} --node-ip-address={self.address} --object-store-memory=200000000"
        if self.python(*words.split()).wait():
            sys.exit((self._folder / "log").read_text())

    def python(self, *words: str) -> "subprocess.Popen[bytes]":
        with (self._folder / "log").open("a") as log:
            return subprocess.Popen([*self._enter.split(), sys.executable, *words], stdout=log, stderr=log)

    def cut_off(self) -> None:
        run(f"ip link set {self._link} down")


def try_job(name: str, with_learner: bool, steps: int, folder: Path) -> bool:
    (folder / "ray").mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Without it in HOME, Ray asks which cloud it is on.
    os.environ.update(HOME=str(folder), RAY_TMPDIR=str(folder), RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
    run("ip link add switch up type bridge")
    head, *others = nodes = [Node(number, folder) for number in (1, 2, 3)]
    for node in nodes:
        node.start_ray()
    job = {"steps": steps, "rollout": SMALL, "checkpoint": {"every_steps": 1000}, **JOBS[name]}
    (folder / "job.json").write_text(json.dumps(job))
    train = ["-m", "trouper", "train", "job.json", "--out"]
    process = head.python(*train, "cut", "resources.actors=3", "--ray", f"{HEAD}:6379")
    events, metrics = folder / "cut/events.jsonl", folder / "cut/metrics.jsonl"
    await_("mid-job", lambda: process.poll() is not None or any(r["env_steps"] > steps / 3 for r in rows(metrics)))
    roles = [[e["role"] for e in rows(events) if e.get("node") == node.address] for node in others]
    assert not any("parameter_server" in held for held in roles), "it belongs on the runner's node"
    victim = next(i for i, held in enumerate(roles) if ("learner" in held) == with_learner)
    others[victim].cut_off()
    cut = time.time()
    if process.wait(_PATIENCE_SECONDS) or head.python(*train, "calm", "resources.actors=0").wait():
        sys.exit((folder / "log").read_text()[-3000:])
    after = [event for event in rows(events) if event["time"] > cut]
    lost = [event for event in after if event["event"] == "lost"]
    assert lost, "the node held nothing that the job needed"
    pause = max(event["time"] for event in after if event["event"] == "started") - cut
    same = outcome(folder / "cut") == outcome(folder / "calm")
    print(f"| {name} | {', '.join(sorted(roles[victim]))} | {pause:.0f} s | {'same' if same else 'FAILED: differs'} |")
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--learner", action="store_true", help="cut off the learner's node, and not the other")
    parser.add_argument("--quick-checks", action="store_true", help="have Ray notice a lost node in seconds")
    parser.add_argument("--steps", type=int, default=30_000)
    options = parser.parse_args()
    if os.getpid() != 1:  # As the first process of a namespace, it takes all of the others with it.
        closed = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        os.execvp("unshare", [*closed, sys.executable, *sys.argv])
    os.environ.update(QUICK_CHECKS if options.quick_checks else {})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        sys.exit(not try_job(options.job, options.learner, options.steps, Path(folder)))


if __name__ == "__main__":
    main()
