"""Times urgent jobs from submission to first step, on a server whose 4 CPUs a less urgent job fills.

That job shrinks for the first, and is suspended for the second. Each urgent job differs from those before it, so that
the time includes its submission's trial.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

from service import running, start_redis

import trouper

ENDLESS = {"env": "CartPole-v1", "steps": 10**9}
LONG = {**ENDLESS, "rollout": {"shards": 3}, "resources": {"actors": 3}}


def measure(kind: str, repeats: int) -> str:
    with ExitStack() as exits:
        folder, variants = exits.enter_context(tempfile.TemporaryDirectory()), count(1)
        flags = ["--listen", "127.0.0.1:0", "--data", folder, "--cpus", "4"]
        flags += ["--redis", start_redis(exits, folder)] if kind == "Redis" else []
        server = exits.enter_context(running(sys.executable, "-m", "trouper", "serve", *flags))
        client = trouper.Client(next(iter(server.stdout or ())).split()[-1])

        def until(job_id: str, condition: Callable[[dict[str, Any]], Any]) -> None:
            while not condition(job := client.get(job_id)):
                if job["state"] not in ("QUEUED", "RUNNING"):
                    raise RuntimeError(job["reason"])
                time.sleep(0.1)

        def urgent(times: list[float]) -> str:
            job = {**ENDLESS, "algorithm": {"lr": 1e-4 * next(variants)}, "resources": {"actors": 1}}
            started, job_id = time.monotonic(), client.submit(job, priority=10)
            until(job_id, lambda job: job["progress"])
            times.append(time.monotonic() - started)
            return job_id

        shrinking, suspending = list[float](), list[float]()
        for _ in range(repeats):
            until(long := client.submit(LONG), lambda job: job["progress"])
            ids = [long, urgent(shrinking), urgent(suspending)]
            if (job := client.get(long))["shrinks"] != 1 or job["suspensions"] != 1:
                raise RuntimeError(f"it gave way otherwise: {job['history']}")
            for job_id in ids:
                client.cancel(job_id)
    cells = [f"{statistics.median(times):.1f}, {max(times):.1f}" for times in (shrinking, suspending)]
    return f"| {kind} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print("| Seconds: median, and longest | After a shrink | After a suspension |")
    for kind in ("SQLite", "Redis"):
        print(measure(kind, repeats), flush=True)


if __name__ == "__main__":
    main()
