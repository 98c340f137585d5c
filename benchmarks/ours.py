"""Trouper's side of speed.py, under the peers' protocol. Usage: python ours.py WORK SETTING SECONDS

A work is a job in works/, with every setting that it doesn't name at its default.
"""

import json
import os
import signal
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from peers.protocol import SOLVED_RETURN, Result, Window

from trouper.runtime.base import Future, Runtime
from trouper.telemetry.observer import Observer, Row

WORKS = Path(__file__).parent / "works"
OVERRIDES = {"default": [], "ray": ["resources.actors=2"], "inline": ["resources.actors=0"]}


class Stopper(Observer):
    def __init__(self, window: Window) -> None:
        self._window = window

    def row(self, row: Row) -> None:
        if row["updates"] and not self._window.result and self._window.finished(row["env_steps"], row["updates"]):
            os.kill(os.getpid(), signal.SIGINT)


def train(work: str, overrides: Sequence[str], seconds: float) -> Result | None:
    """With its metrics, TensorBoard and checkpoints, as `trouper train` has them."""
    from trouper.api.training import Launch, train_draft
    from trouper.spec.draft import Draft

    draft, window = Draft.of(WORKS / f"{work}.yaml").override(["steps=1000M", *overrides]), Window(seconds)
    with suppress(KeyboardInterrupt):
        train_draft(draft, "run", Launch(progress=False, observer=Stopper(window)))
    return window.result


def solve(work: str, overrides: Sequence[str], seed: float) -> Result | None:
    from trouper.cli.app import main

    words = ["ppo-cartpole", f"stop.mean_return={SOLVED_RETURN}", f"seed={int(seed)}", *overrides]
    sys.argv = ["trouper", "train", *words, "--out", "run"]
    with suppress(SystemExit):
        main()
    summary = json.loads(Path("run/summary.json").read_text())
    return Result(*(summary[key] for key in Result._fields)) if summary["reason"] == "mean_return" else None


def gae(work: str, overrides: Sequence[str], seconds: float) -> Result | None:
    """On one thread, with the settings of a learner's process."""
    import torch

    from trouper.losses import returns
    from trouper.machine import keep_freed_memory, use_one_thread

    keep_freed_memory()
    use_one_thread()
    (values, next_values, rewards), ends = torch.randn(3, 1000, 1000), torch.rand(1000, 1000) < 0.01
    window, elements, cuts = Window(seconds), 0, torch.zeros_like(ends)
    while not window.finished(elements, 0):
        advantages = returns.gae(rewards, values, next_values, ends, cuts, 0.99, 0.95)
        elements += (values + advantages).numel()  # The peer gives the critic's targets too.
    return window.result


def collect(work: str, overrides: Sequence[str], seconds: float) -> Result | None:
    from trouper.learner.worker import LearnerWorker
    from trouper.rollout.actor import Actor
    from trouper.runtime.launch import embedded_runtime
    from trouper.spec.draft import Draft
    from trouper.training.learners import Learners
    from trouper.training.plan import make_plan

    plan, window = make_plan(Draft.of(WORKS / f"{work}.yaml").override(overrides).job(), None), Window(seconds)

    def rounds(runtime: Runtime) -> Iterator[int]:
        """Each fragment and its snapshot come to this process, as they would to a learner and a runner."""
        learners = Learners(plan, runtime, 0, 0)
        actors = [runtime.start("actor", partial(Actor, plan.setup), cpus=1) for _ in range(plan.shards)]
        built = [actor.call(Actor.host, plan.shard(shard), None) for shard, actor in enumerate(actors)]
        weights, _ = runtime.get(learners.first.call(LearnerWorker.weights)), list(map(runtime.get, built))
        runtime.stop(learners.workers)
        asked = deque[list[Future]](maxlen=2)
        for number in count():
            asked.append([actor.call(Actor.deliver, shard, weights) for shard, actor in enumerate(actors)])
            if number:
                yield sum(runtime.get(delivery)[0].steps for delivery in asked[0])

    with embedded_runtime(plan.shards + 1, 0, 2 * plan.bytes_in_flight) as runtime:
        steps = 0
        for more in rounds(runtime):
            if window.finished(steps := steps + more, 0):
                break
    return window.result


if __name__ == "__main__":
    work, setting, number, *more = sys.argv[1:]
    run = {"solve_cartpole": solve, "gae": gae, "collect_vmas": collect}.get(work, train)
    if (result := run(work, OVERRIDES[setting] + more, float(number))) is None:
        sys.exit("training ended before the measurement did")
    print("\n" + json.dumps(result._asdict()), flush=True)
