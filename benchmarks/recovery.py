"""Times the loss of an actor, the keeping of snapshots, and arrival order with a slow shard."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from chaos import HERE, rows
from timing import spread

import trouper

JOBS: dict[str, dict[str, Any]] = {
    "CartPole, PPO": {"env": "CartPole-v1", "steps": 400_000},
    "CartPole, IMPALA": {"env": "CartPole-v1", "algorithm": "impala", "steps": 800_000},
    "Pong, IMPALA": {"env": "ALE/Pong-v5", "algorithm": "impala", "steps": 6_000},
    "Leduc, a league": {"env": {"source": "openspiel", "id": "leduc_poker"}, "league": "alphastar", "steps": 150_000},
}
# Python runs this in every process that has its folder on PYTHONPATH. No shard is saved, so none could be rebuilt.
WITHOUT_SNAPSHOTS = """
import sys
if "default_worker.py" in sys.orig_argv[1]:
    from trouper.rollout import env_shard, game_shard
    env_shard.EnvShard.snapshot = game_shard.GameShard.snapshot = lambda self: {}
"""


def launch(job: dict[str, Any], folder: Path, **environment: str) -> "subprocess.Popen[bytes]":
    (file := folder / "job.json").write_text(json.dumps({"resources": {"actors": 2}, "evaluation": False, **job}))
    command = [sys.executable, "-m", "trouper", "train", file, "--out", folder / "run"]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def rate(job: dict[str, Any], snapshots: bool) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "sitecustomize.py").write_text("" if snapshots else WITHOUT_SNAPSHOTS)
        path = os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))
        if launch(job, Path(scratch), PYTHONPATH=path).wait():
            sys.exit(f"failed: {job}")
        manifest = max(Path(scratch).glob("run/checkpoints/step-*/manifest.json"))
        assert all(json.loads(manifest.read_text())["state"]["shards"]) == snapshots
        return json.loads(Path(scratch, "run/summary.json").read_text())["steps_per_second"]


def losses(job: dict[str, Any], count: int) -> list[float]:
    """How much longer each round with a kill took than the median round, replay included."""
    with tempfile.TemporaryDirectory() as scratch, launch(job | {"steps": 10**9}, Path(scratch)) as process:
        metrics, events, found = Path(scratch, "run/metrics.jsonl"), Path(scratch, "run/events.jsonl"), []

        def rounds(more: int) -> list[float]:
            first = len(rows(metrics))
            while len(seconds := [row["seconds"] for row in rows(metrics)]) < first + more:
                assert process.poll() is None
                time.sleep(0.1)
            return [
                after - before
                for before, after in zip(seconds[max(0, first - 1) :], seconds[first or 1 :], strict=False)
            ]

        try:
            usual = sorted(rounds(8))[3]
            for _ in range(count):
                os.kill([event["pid"] for event in rows(events) if event.get("role") == "actor"][-1], signal.SIGKILL)
                found.append(max(rounds(5)) - usual)
        finally:
            process.terminate()
    return found


def arrival_share() -> float:
    """Of the sum of the shards' own rates, each of which is measured with that shard alone."""

    def steps_per_second(*pauses: float) -> float:
        envs = [{"factory": "odd_envs:Sleeper", "kwargs": {"seconds": pause}} for pause in pauses]
        job = {
            "env": envs[0],
            "module_paths": [str(HERE)],
            "algorithm": "impala",
            "rollout": {"shards": [{"env": env, "envs": 2} for env in envs], "length": 16, "order": "arrival"},
            "resources": {"actors": len(envs)},
            "stop": {"minutes": 0.25 if len(envs) > 1 else 0.06},
        }
        with tempfile.TemporaryDirectory() as out:
            return trouper.train(job, out, progress=False).steps_per_second

    return steps_per_second(0.002, 0.002, 0.002, 0.02) / (3 * steps_per_second(0.002) + steps_per_second(0.02))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["loss", "snapshots", "arrival"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a job's name")
    options = parser.parse_args()
    turns = range(options.repeats)
    if options.what == "arrival":
        print(f"Share of the shards' own rates: {spread([arrival_share() for _ in turns], '.2f')}")
        return
    for name, job in ((name, job) for name, job in JOBS.items() if options.only in name):
        if options.what == "loss":
            print(f"| {name} | {spread(losses(job, options.repeats), '.1f')} s |", flush=True)
        else:
            print(f"| {name} | {spread([rate(job, True) / rate(job, False) for _ in turns], '.2f')} |", flush=True)


if __name__ == "__main__":
    main()
