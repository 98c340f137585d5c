"""Builds the product's own parts from a job, for the tests to drive."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import trouper
from trouper.rollout.actor import Actor
from trouper.runtime.inline import InlineRuntime
from trouper.spec.draft import Draft
from trouper.storage.checkpoints import Checkpoints
from trouper.training.feeds import start_feed
from trouper.training.learners import Learners
from trouper.training.plan import make_plan

HELPERS = Path(__file__).parent
ROOT = HELPERS.parents[1]
TROUPER = [sys.executable, "-m", "trouper"]
TIMINGS = ("seconds", "_per_second", "_busy")
MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


def toy(name, mode=None, module="toy_envs", **kwargs):
    """The `env` section for one of toy_envs, as a vector env if an auto-reset mode is given."""
    if mode:
        return {"factory": f"{module}:vector", "batched": True, "kwargs": {"mode": mode, "env": name, **kwargs}}
    return {"factory": f"{module}:{name}", "kwargs": kwargs}


task = partial(toy, module="task_envs")
TENSOR_CARTPOLE, TENSOR_PENDULUM = ({"source": "tensor", "id": name} for name in ("CartPole-v1", "Pendulum-v1"))


game = partial(toy, module="game_envs")
KUHN, TICTACTOE = {"source": "openspiel", "id": "kuhn_poker"}, {"source": "pettingzoo", "id": "classic/tictactoe-v3"}
PONG, SPREAD = (
    {"source": "tensor", "id": "Pong-v0"},
    {"source": "vmas", "id": "simple_spread", "kwargs": {"max_steps": 6}},
)


def tensor(name, **kwargs):
    return {"factory": f"tensor_envs:{name}", "batched": True, "kwargs": kwargs}


def small_job(env, shards=2, envs=2, length=8, **keys):
    rollout = {"shards": shards, "envs_per_shard": envs, "length": length, **keys.pop("rollout", {})}
    return {"env": env, "steps": 256, "resources": {"actors": 0}, "rollout": rollout, **keys}


def replay_job(name, env, algorithm=(), **keys):
    """A small job for sac, td3 or dqn."""
    algorithm = {"name": name, "batch_size": 16, "warmup_steps": 40, **dict(algorithm)}
    return small_job(env, algorithm=algorithm, **{"network": {"hidden": [32, 32]}, **keys})


def train(job, out="run", **overrides):
    return trouper.train(job, out, overrides=overrides, progress=False)


class Rig:
    """An actor and a learner, with any replay shards, and no runner."""

    def __init__(self, job, snapshots=None):
        self.plan = plan = make_plan(Draft.of(job).job(), None)
        self.learners = Learners(plan, runtime := InlineRuntime(ExitStack()), 1, 0)
        self.feed = start_feed(plan, runtime, self.learners, Checkpoints(Path("checkpoints")))
        self.learner, self.actor, self.rounds = self.learners.first._instance, Actor(plan.setup), 0
        self.inexact = [
            self.actor.host(plan.shard(i), snapshot) for i, snapshot in enumerate(snapshots or [None] * plan.shards)
        ]

    def collect(self):
        return [self.actor.collect(i, 0, self.learner.weights()) for i in range(self.plan.shards)]

    def rollout(self, fragments, model=None):
        """What the algorithm would be given of these fragments."""
        from trouper.batches.trajectories import Trajectories  # Some tests import this file to run without torch.
        from trouper.devices.base import Device

        steps = Trajectories.join([Trajectories.of(fragment, Device()) for fragment in fragments])
        return trouper.Rollout.from_steps(
            steps, model or self.learner.model, range(len(steps.memory)), len(steps.memory)
        )

    def learn(self, fragments=None):
        """One round's metrics."""
        reports, _ = self.feed.learn(self.rounds, list(enumerate(fragments or self.collect())))
        self.rounds += 1
        totals = self.feed.finish(self.learners.report(reports)).totals
        return {name: amount / count for name, (amount, count) in totals.items()}


def rows(run, name="metrics"):
    path = Path(run) / f"{name}.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def timeless_rows(run):
    return [{key: value for key, value in row.items() if not key.endswith(TIMINGS)} for row in rows(run)]


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def write_job(job, name="job.json"):
    Path(name).write_text(json.dumps(job))
    return name


def environment(**more):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(HELPERS), *filter(None, [os.environ.get("PYTHONPATH")])]),
        **more,
    }


def command(*words, **options):
    return subprocess.run(
        [*TROUPER, *words], capture_output=True, text=True, timeout=300, **{"env": environment(), **options}
    )


def wait_until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return result
