"""How the rate grows with actors, and what the runner and the parameter server spend on feeding them."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
from timing import spread

from trouper.api.training import Launch, train_draft
from trouper.learner.parameter_server import ParameterServer
from trouper.runtime.launch import embedded_runtime
from trouper.spec.draft import Draft
from trouper.telemetry.observer import Observer, Row
from trouper.weights import Weights

HERE = Path(__file__).parent
PARAMETERS = 10_000_000
ALGORITHMS = {  # each with its `rollout.lag`
    "PPO": ({"name": "ppo"}, 0),
    "PPO with `rollout.lag: 1`": ({"name": "ppo"}, 1),
    "IMPALA": ({"name": "impala", "minibatches": 1}, 1),
}


class CpuClock(Observer):
    """The CPU seconds of this process, which is the runner, with all of Ray's threads in it."""

    def __init__(self) -> None:
        self.marks: list[tuple[int, float]] = []

    def row(self, row: Row) -> None:
        self.marks.append((row["env_steps"], time.process_time()))


def train(name: str, actors: int, seconds: float, shards: int | None = None) -> tuple[float, float]:
    """Gives steps a second, and the runner's CPU seconds for each fragment.

    Each shard has one env, and an actor's shards together sleep for 5 ms a step.
    """
    (algorithm, lag), shards = ALGORITHMS[name], shards or actors
    rollout = {"shards": shards, "envs_per_shard": 1, "length": 64, "lag": lag}
    job: dict[str, Any] = {
        "env": {"factory": "odd_envs:Sleeper", "kwargs": {"seconds": 0.005 * actors / shards}},
        "module_paths": [str(HERE)],
        "algorithm": algorithm,
        "rollout": rollout,
    }
    job |= {"steps": 10**9, "stop": {"minutes": seconds / 60}, "resources": {"actors": actors}}
    with tempfile.TemporaryDirectory() as folder:
        result = train_draft(Draft.of(job), folder, Launch(progress=False, observer=(clock := CpuClock())))
    (first, began), (last, ended) = clock.marks[1], clock.marks[-1]
    return result.steps_per_second, (ended - began) / (last - first) * rollout["length"]


def actors(seconds: float, repeats: int) -> None:
    counts = 1, 4, 16
    print("| Algorithm | Actors | Steps/s | Share of linear | Runner's ms a fragment |\n" + "|---" * 5 + "|")
    for name in ALGORITHMS:
        turns = [[train(name, count, seconds) for count in counts] for _ in range(repeats)]
        for place, count in enumerate(counts):
            rate, cost = (median(turn[place][figure] for turn in turns) for figure in (0, 1))
            shares = spread([turn[place][0] / (count * turn[0][0]) for turn in turns], ".0%")
            print(f"| {name} | {count} | {rate:,.0f} | {shares} | {1000 * cost:.2f} |", flush=True)


def shards(seconds: float, repeats: int) -> None:
    print("| Algorithm | The runner's CPU ms a fragment, with 256 shards on 16 actors |\n|---|---|")
    for name in ALGORITHMS:
        print(f"| {name} | {spread([1000 * train(name, 16, seconds, 256)[1] for _ in range(repeats)], '.2f')} |")


class Reader:
    def read(self, weights: Weights) -> None:
        weights.unpack()


def broadcast(seconds: float, repeats: int) -> None:
    """A version goes through the parameter server to 1 and to 4 readers, which unpack it as an actor does."""
    weights = Weights.pack(0, {"policy": np.ones(PARAMETERS, np.float32)})
    print(
        "| Readers | Parameter server's CPU ms a broadcast | A reader's | Until all have it, ms |\n" + "|---" * 4 + "|"
    )
    with embedded_runtime(6, 0, 8 * weights.data.nbytes) as runtime:
        server = runtime.start("server", partial(ParameterServer, 1, False), cpus=0)
        source = runtime.start("source", partial(ParameterServer, 0, False), cpus=0)
        version = source.call(ParameterServer.publish, weights)  # in the object store, as a learner's is
        readers = [runtime.start("reader", Reader, cpus=0) for _ in range(4)]
        processes = [psutil.Process(runtime.get(worker.ready).pid) for worker in (server, readers[0])]

        def costs(count: int) -> list[float]:
            before, started, rounds = [sum(own.cpu_times()[:2]) for own in processes], time.perf_counter(), 0
            while time.perf_counter() - started < seconds / 4:
                published, rounds = server.call(ParameterServer.publish, version), rounds + 1
                for done in [reader.call(Reader.read, published) for reader in readers[:count]]:
                    runtime.wait([done], 1, None)
            spent = [sum(own.cpu_times()[:2]) - old for own, old in zip(processes, before, strict=True)]
            return [1000 * amount / rounds for amount in (*spent, time.perf_counter() - started)]

        costs(4)
        for count in (1, 4):
            columns = zip(*(costs(count) for _ in range(repeats)), strict=True)
            print(f"| {count} | {' | '.join(spread(column, '.0f') for column in columns)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["actors", "shards", "broadcast"])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    {"actors": actors, "shards": shards, "broadcast": broadcast}[options.part](options.seconds, options.repeats)
