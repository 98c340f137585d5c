"""Trains each task with only `env`, `algorithm` and `steps`, and Stable-Baselines3's defaults for the same CPU time.

It fails if Trouper is behind on a task, if a run gets a diagnosis, or if fewer than four in five of the tasks with a
tuned score reach 90% of it, counted from random play. It needs `pip install box2d highway-env`.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from default_tasks import LARGE_REWARDS, TASKS, Task, make, score
from peers.catalogue import GYMNASIUM, MUJOCO, TORCH, Peer, install
from results import remembered

import trouper

HERE = Path(__file__).absolute().parent
ENVS = ("box2d==2.3.10", "highway-env==1.12.2", "minigrid==3.3.0", "minatar==1.0.15", "popgym==1.0.7")
SB3 = Peer(
    "SB3",
    HERE / "peers/sb3_defaults.py",
    "defaults",
    (TORCH, MUJOCO, *GYMNASIUM, *ENVS, "shimmy[dm-control]==2.1.0", "stable-baselines3==2.9.2"),
    {},
)
TUNED_SHARE, TASKS_SHARE = 0.9, 0.8


def run(*words: object) -> tuple[str, float]:
    """Gives a command's output, and the CPU time of all of its processes."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=HERE, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def ours(task: Task, seed: int, overrides: list[str]) -> dict[str, Any]:
    env = f"{{factory: {task.env}}}" if task.env == LARGE_REWARDS else task.env
    job = [f"env={env}", f"algorithm={task.algorithm}", f"steps={task.steps}", f"seed={seed}", *overrides]
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = run(sys.executable, "-m", "trouper", "train", *job, "resources.actors=0", "--out", folder)
        diagnoses = json.loads(Path(folder, "summary.json").read_text())["diagnoses"]
        found = score(make(task.env), trouper.load_policy(folder).act, task.episodes)
    return {"score": found, "cpu_seconds": seconds, "diagnoses": diagnoses}


def theirs(name: str, seed: int, seconds: float, venvs: Path) -> dict[str, Any]:
    return json.loads(run(install(SB3, venvs), SB3.script, name, seed, seconds)[0].splitlines()[-1])


def random_score(task: Task) -> float:
    (env := make(task.env)).action_space.seed(0)
    return score(env, lambda *_: env.action_space.sample(), task.episodes)


def is_behind(own: list[float], other: list[float]) -> bool:
    """By more than the standard error of the difference between the means."""
    error = (stdev(own) ** 2 / len(own) + stdev(other) ** 2 / len(other)) ** 0.5 if len(own) > 1 else 0
    return fmean(own) < fmean(other) - error


def listed(scores: list[float]) -> str:
    return "; ".join(f"{own:,.0f}" if abs(own) >= 100 else f"{own:.3g}" for own in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="to try other defaults")
    parser.add_argument("--only", default="", help="a pattern for the tasks' names")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--alone", action="store_true", help="leaves out Stable-Baselines3")
    parser.add_argument("--results", type=Path, default=Path("build/defaults.jsonl"), help="delete it to start anew")
    parser.add_argument("--venvs", type=Path, default=Path("build/peers"))
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    kept, faults, reached = partial(remembered, options.results), [], []

    print("| Env | Algorithm | Steps | CPU minutes | Trouper | Stable-Baselines3 | Tuned | Share of that |")
    print("|---" * 8 + "|")
    for name, task in TASKS.items():
        if not re.search(options.only, name):
            continue
        own, other, seconds = [], [], []
        for seed in options.seeds:
            key = [name, seed, options.overrides]
            found = kept(["trouper", *key], partial(ours, task, seed, options.overrides))
            own.append(found["score"])
            seconds.append(found["cpu_seconds"])
            faults += [f"{name}, seed {seed}, {line}" for line in found["diagnoses"]]
            if not options.alone:
                other.append(kept(["sb3", *key], partial(theirs, name, seed, seconds[-1], options.venvs))["score"])
        if other and is_behind(own, other):
            faults.append(f"{name} is behind Stable-Baselines3")
        tuned = " | "
        if task.tuned is not None:
            floor = random_score(task)
            reached.append((share := (fmean(own) - floor) / (task.tuned - floor)) >= TUNED_SHARE)
            tuned = f"{task.tuned:,g} | {share:.0%}"
        cells = task.env, task.algorithm, task.steps, f"{fmean(seconds) / 60:.1f}", listed(own), listed(other), tuned
        print(f"| {' | '.join(cells)} |", flush=True)
    if reached and fmean(reached) < TASKS_SHARE:
        faults.append(f"only {sum(reached)} of {len(reached)} tasks reach {TUNED_SHARE:.0%} of their tuned score")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
