"""Times the same work in Trouper and in Stable-Baselines3, one run at a time and in turns."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from trouper.machine import usable_cpus

HERE = Path(__file__).parent
STEPS = {"ppo_cartpole": 1_000_000, "sac_halfcheetah": 5000}  # each work is a job here, and a function of sb3.py


class Timing(NamedTuple):
    whole: float  # steps/s from launch to exit
    warm: float  # steps/s after the first round of updates


def timed(command: list[str], summary: Callable[[str], str]) -> Timing:
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(summary(done.stdout))
    return Timing(result["env_steps"] / seconds, result["steps_per_second"])


def run_trouper(work: str, steps: int, *overrides: str) -> Timing:
    with tempfile.TemporaryDirectory() as out:
        words = ["train", str(HERE / f"{work}.yaml"), f"steps={steps}", *overrides, "--out", out]
        return timed([sys.executable, "-m", "trouper", *words], lambda _: Path(out, "summary.json").read_text())


def run_sb3(python: str, work: str, steps: int, threads: int) -> Timing:
    return timed([python, str(HERE / "sb3.py"), work, str(steps), str(threads)], lambda output: output)


def spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=STEPS)
    parser.add_argument("--sb3-python", required=True, help="a Python that has stable-baselines3")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    work = options.work, options.steps or STEPS[options.work]

    ours = {
        "Trouper on Ray": partial(run_trouper, *work),
        "Trouper in one process": partial(run_trouper, *work, "resources.actors=0"),
    }
    theirs = {
        f"SB3, threads: {threads}": partial(run_sb3, options.sb3_python, *work, threads)
        for threads in (1, 2, 4, 8)
        if threads <= usable_cpus()
    }
    timings: dict[str, list[Timing]] = {name: [] for name in ours | theirs}
    for _ in range(options.repeats):
        for name, run in (ours | theirs).items():
            timings[name].append(run())
            print(f"{name}: {timings[name][-1]}", file=sys.stderr)

    best = max(theirs, key=lambda name: median(timing.whole for timing in timings[name]))
    print("| | Launch to exit, steps/s | Ratio | After warm-up, steps/s | Ratio |\n|---|---|---|---|---|")
    for name, runs in timings.items():
        cells = []
        for own, peer in zip(zip(*runs, strict=True), zip(*timings[best], strict=True), strict=True):
            ratios = [a / b for a, b in zip(own, peer, strict=True)]
            cells += [spread(list(own), ",.0f"), "1" if name == best else spread(ratios, ".2f")]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
