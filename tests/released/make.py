"""Writes a new folder of samples, for a new format version. Those of released versions are never written again.

From the project's root: PYTHONPATH=tests/helpers python tests/released/make.py tests/released/vN
"""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import redis
from rig import KUHN, command, replay_job, small_job, train, write_job
from servers import Redis, Server

import trouper
from trouper.training import plan

SMALL = {"network": {"hidden": [4]}, "tracking": {"tensorboard": False}, "steps": 96}
RUNS = {
    "ppo": (small_job("CartPole-v1", evaluation={"episodes": 2}) | SMALL, [0.1, 0.2, 0.0, -0.1]),
    "sac": (replay_job("sac", "Pendulum-v1", replay={"prioritized": True}) | SMALL, [1.0, 0.0, 0.5]),
    "league": (small_job(KUHN, league={"scheme": "fictitious", "snapshot_every_steps": 32}) | SMALL, [1.0] * 11),
}
JOB = RUNS["ppo"][0]


def fill(server):
    done = server.client.submit(JOB, name="done", request_id="first")
    server.client.wait(done)
    paused = server.client.submit(JOB | {"seed": 1}, name="paused")
    server.client.pause(paused)
    facts = {"jobs": server.client.list(), "events": list(server.client.watch(done))}
    facts["token"] = server.client.users.add("ada", cpus=4, job_seconds=60)
    facts |= {"users": server.client.users.list(), "changes": server.client.users.log()}
    facts["history"] = server.client.get(done)["history"]
    facts["logs"] = list(server.client.logs(done))
    server.stop()
    return facts


def main(out):
    expected, plan.ReplayPlan = {}, partial(plan.ReplayPlan, segment_bytes=1000)  # so that the replay has files too
    for name, (job, observation) in RUNS.items():
        policy = trouper.load_policy(train(job, name).path)
        output = policy.act(observation) if name == "sac" else policy.probabilities(observation)
        expected[name] = {"observation": observation, "output": output.tolist()}
    command("sweep", write_job({"job": JOB, "seeds": [1]}, "sweep-file.json"), "--out", "sweep").check_returncode()
    with Server(data="sqlite", TROUPER_TOKEN="sample") as server:
        expected["sqlite"] = fill(server)
    with (
        Redis("redis-server", ".") as store,
        Server("--redis", store.url, data="redis", TROUPER_TOKEN="sample") as server,
    ):
        expected["redis"] = fill(server)
        redis.Redis.from_url(store.url).save()
    shutil.move("dump.rdb", "redis")
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.copytree(
        ".", out, ignore=shutil.ignore_patterns("*.log", "*.lock", "*-reserve", "appendonlydir", "logs", "work")
    )


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory(prefix="samples-") as scratch:
        os.chdir(scratch)
        main(target)
