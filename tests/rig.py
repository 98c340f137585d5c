"""Builds the product's own parts from a job, for the tests to drive."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import trouper
from trouper.spec.draft import Draft
from trouper.training.plan import make_plan
from trouper.workers.actor import Actor
from trouper.workers.learner import Learner
from trouper.workers.shard import ShardPlan

TESTS = Path(__file__).parent
TROUPER = [sys.executable, "-m", "trouper"]
TIMINGS = ("seconds", "steps_per_second", "actor_busy", "learner_busy")
MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


def toy(name, mode=None, **kwargs):
    """The `env` section for one of toy_envs, as a vector env if an auto-reset mode is given."""
    if mode:
        return {"factory": "toy_envs:vector", "batched": True, "kwargs": {"mode": mode, "env": name, **kwargs}}
    return {"factory": f"toy_envs:{name}", "kwargs": kwargs}


def small_job(env, shards=2, envs=2, length=8, **keys):
    rollout = {"shards": shards, "envs_per_shard": envs, "length": length, **keys.pop("rollout", {})}
    return {"env": env, "steps": 256, "resources": {"actors": 0}, "rollout": rollout, **keys}


def train(job, out="run", **overrides):
    return trouper.train(job, out, overrides=overrides, progress=False)


class Rig:
    """An actor and a learner, without a runner."""

    def __init__(self, job, snapshots=None):
        self.plan = plan = make_plan(Draft.of(job).job(), None)
        job = plan.job
        self.learner = Learner(plan.setup, job.algorithm, job.normalize, job.steps, 1)
        self.actor = Actor(plan.setup)
        self.inexact = [
            self.actor.host(
                ShardPlan(i, plan.source, job.rollout.envs_per_shard, job.rollout.length, job.tracking.info), snapshot
            )
            for i, snapshot in enumerate(snapshots or [None] * plan.shards)
        ]

    def collect(self):
        return [self.actor.collect(i, 0, self.learner.weights()) for i in range(self.plan.shards)]

    def learn(self):
        """One round's metrics."""
        report, _ = self.learner.learn(*self.collect())
        return {name: amount / count for name, (amount, count) in report.totals.items()}


def rows(run, name="metrics"):
    path = Path(run) / f"{name}.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def timeless_rows(run):
    return [{key: value for key, value in row.items() if key not in TIMINGS} for row in rows(run)]


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def write_job(job, name="job.json"):
    Path(name).write_text(json.dumps(job))
    return name


def environment(**more):
    return {**os.environ, "PYTHONPATH": str(TESTS), **more}


def command(*words, **options):
    return subprocess.run(
        [*TROUPER, *words], capture_output=True, text=True, timeout=300, **{"env": environment(), **options}
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result
