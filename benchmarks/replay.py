"""Measures one replay shard on Ray, holding HalfCheetah's steps: samples a second, and memory."""

import argparse
import sys
import time
from functools import partial
from itertools import cycle, islice, product
from statistics import median

import numpy as np
import psutil

from trouper.experience import Fragment
from trouper.learner.learner import Learner
from trouper.replay.messages import Feedback
from trouper.replay.shard import ReplayShard
from trouper.rollout.actor import Actor
from trouper.runtime.base import Runtime
from trouper.runtime.launch import embedded_runtime
from trouper.spec.job import Job
from trouper.training.plan import Plan, make_plan

SIZES = (100_000, 1_000_000)
ROUND = 100  # steps, each followed by a minibatch, as in SAC's default job
BATCH = 256


def plan_for(capacity: int, prioritized: bool) -> Plan:
    rollout = {"shards": 1, "envs_per_shard": 4, "length": ROUND // 4}
    replay = {"capacity": capacity, "prioritized": prioritized}
    return make_plan(Job(env="HalfCheetah-v5", algorithm="sac", rollout=rollout, replay=replay), None)


def one_episode(plan: Plan) -> list[Fragment]:
    """Real steps of a random policy, up to the time limit, so that they can be stored again and again."""
    job, actor = plan.job, Actor(plan.setup)
    weights = Learner(plan.learner).weights()
    actor.host(plan.shard(0), None)
    return [actor.collect(0, i, weights) for i in range(1000 // job.rollout.length)]


class Subject:
    """A full shard."""

    def __init__(self, runtime: Runtime, plan: Plan, fragments: list[Fragment]) -> None:
        self._runtime, self._settings, self._fragments = runtime, plan.job.replay, cycle(fragments)
        self._shard = runtime.start("replay", partial(ReplayShard, *plan.replay_shards), cpus=0)
        self._process = psutil.Process(runtime.get(self._shard.ready).pid)
        self._empty = self._private_bytes()
        for fragment in islice(self._fragments, self._settings.capacity // ROUND + 1):
            stats, _ = self._shard.call_for_two(ReplayShard.add, None, fragment)
            self.size = runtime.get(stats).size
        self.stored_bytes = self.added_bytes()

    def added_bytes(self) -> int:
        return self._private_bytes() - self._empty

    def samples_per_second(self, seconds: float) -> float:
        """Whole rounds, one at a time: new priorities, an insert, a draw, and a copy of it in this process."""
        errors, feedback = np.random.default_rng(0).exponential(size=ROUND * BATCH).astype(np.float32), None
        rounds, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            stats, _ = self._shard.call_for_two(ReplayShard.add, feedback, next(self._fragments))
            draw = self._runtime.get(self._shard.call(ReplayShard.draw, rounds := rounds + 1, ROUND * BATCH, stats))
            steps = draw.transitions
            for array in (steps.observations["obs"], steps.actions, steps.rewards, steps.next_observations["obs"]):
                array.copy()
            feedback = Feedback([draw.ids.copy()], [errors]) if self._settings.prioritized else None
        return rounds * ROUND * BATCH / (time.perf_counter() - started)

    def _private_bytes(self) -> int:
        memory = self._process.memory_info()
        return memory.rss - memory.shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    plans = {(prioritized, size): plan_for(size, prioritized) for prioritized, size in product((False, True), SIZES)}
    first = plans[False, SIZES[0]]
    fragments = one_episode(first)
    raw = first.spaces.observation_bytes + 4 * first.spaces.action.size + 4 + 1  # and a reward, and how it ended
    with embedded_runtime(len(plans), 4 * first.bytes_in_flight) as runtime:
        subjects = {key: Subject(runtime, plan, fragments) for key, plan in plans.items()}
        rates: dict[tuple[bool, int], list[float]] = {key: [] for key in plans}
        for _, key in product(range(options.repeats), plans):
            rates[key].append(subjects[key].samples_per_second(options.seconds))
            print(key, f"{rates[key][-1]:,.0f}", file=sys.stderr)
        print(
            "| Sampling | Steps held | Samples/s | Slowdown | Memory | Over raw | While serving |\n" + "|---" * 7 + "|"
        )
        for (prioritized, size), subject in subjects.items():
            own = rates[prioritized, size]
            slowdown = median(a / b for a, b in zip(rates[prioritized, SIZES[0]], own, strict=True))
            print(
                f"| {'Prioritised' if prioritized else 'Uniform'} | {subject.size:,} "
                f"| {median(own):,.0f} ({min(own):,.0f} to {max(own):,.0f}) | {slowdown:.2f} "
                f"| {subject.stored_bytes / 1e6:.1f} MB | {subject.stored_bytes / subject.size / raw:.2f} "
                f"| {subject.added_bytes() / 1e6:.1f} MB |"
            )


if __name__ == "__main__":
    main()
