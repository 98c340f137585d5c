"""Times collection from tensor CartPole on the CPU: a 64x64 policy, 4,096 envs a shard, and no learning."""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

from trouper import Job
from trouper.learner.learner import Learner
from trouper.rollout.actor import Actor
from trouper.runtime.base import Runtime
from trouper.runtime.inline import inline_runtime
from trouper.runtime.launch import embedded_runtime
from trouper.training.plan import Plan, make_plan

ENVS, LENGTH = 4096, 32


def collector(runtime: Runtime, plan: Plan, shards: int) -> Callable[[float], float]:
    """Each shard gets an actor. The function gives steps/s over some seconds, with the fragments fetched."""
    weights = Learner(plan.learner).weights()
    actors = [runtime.start("actor", partial(Actor, plan.setup), cpus=1) for _ in range(shards)]
    for shard, actor in enumerate(actors):
        runtime.get(actor.call(Actor.host, plan.shard(shard), None))

    def rate(seconds: float) -> float:
        steps, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            fragments = [actor.call(Actor.collect, shard, 2**30, weights) for shard, actor in enumerate(actors)]
            steps += sum(runtime.get(fragment).steps for fragment in fragments)
        return steps / (time.perf_counter() - started)

    rate(1)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    rollout = {"shards": 2, "envs_per_shard": ENVS, "length": LENGTH}
    plan = make_plan(
        Job(env={"source": "tensor", "id": "CartPole-v1"}, rollout=rollout, resources={"device": "cpu"}), None
    )
    with ExitStack() as exits:
        subjects = {
            "One shard, in one process": collector(exits.enter_context(inline_runtime()), plan, 1),
            "Two shards, on two Ray actors": collector(
                exits.enter_context(embedded_runtime(2, 0, plan.bytes_in_flight)), plan, 2
            ),
        }
        turns = [[rate(options.seconds) / 1e6 for rate in subjects.values()] for _ in range(options.repeats)]
    print("| | Million steps/s |\n|---|---|")
    for name, rates in zip(subjects, zip(*turns, strict=True), strict=True):
        print(f"| {name} | {median(rates):.2f} ({min(rates):.2f} to {max(rates):.2f}) |")


if __name__ == "__main__":
    main()
