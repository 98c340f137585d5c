"""Compares the off-policy algorithms for Box actions on MuJoCo, each with its defaults and on one core.

A run ends at `--steps`, or when it has used `--minutes` of CPU time. Its score is the final policy's mean return over
20 episodes. The normalised score is the mean over the envs of that, divided by the published score of TD3 at 1M steps.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from default_tasks import make, score
from results import remembered

import trouper
from trouper.callbacks import Run

TD3 = {"HalfCheetah-v5": 10574, "Hopper-v5": 3226, "Walker2d-v5": 3946, "Ant-v5": 3942, "Humanoid-v5": 5165}
ALGORITHMS = ["flashsac", "tqc", "crossq", "td7:Td7", "sac"]
EPISODES = 20


class Deadline:
    def __init__(self, minutes: float) -> None:
        self.end = time.process_time() + 60 * minutes

    def on_round(self, run: Run) -> None:
        if time.process_time() >= self.end:
            run.stop("cpu time")


def train(algorithm: str, env: str, seed: int, steps: str, minutes: float, overrides: list[str]) -> dict[str, Any]:
    job = {"env": env, "algorithm": algorithm, "steps": steps, "seed": seed, "resources": {"actors": 0}}
    job["module_paths"], started = [str(Path(__file__).absolute().parent)], time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        result = trouper.train(job, folder, overrides=overrides, callbacks=[Deadline(minutes)], progress=False)
        used = (time.process_time() - started) / 60
        found = score(make(env), trouper.load_policy(folder).act, EPISODES)
    return {"score": found, "env_steps": result.env_steps, "cpu_minutes": used, "training": result.mean_return}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--algorithms", nargs="+", default=ALGORITHMS)
    parser.add_argument("--envs", nargs="+", default=list(TD3), choices=list(TD3))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--steps", default="300k")
    parser.add_argument("--minutes", type=float, default=45.0)
    parser.add_argument("--results", type=Path, default=Path("build/control.jsonl"), help="delete it to start anew")
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    print(f"| Algorithm | {' | '.join(options.envs)} | Normalised |\n{'|---' * (len(options.envs) + 2)}|")
    for algorithm in options.algorithms:
        cells, shares = [], []
        for env in options.envs:
            keys = ([algorithm, env, seed, options.steps, options.minutes, options.overrides] for seed in options.seeds)
            runs = [remembered(options.results, key, partial(train, *key)) for key in keys]
            shares.append(fmean(run["score"] for run in runs) / TD3[env])
            steps, minutes = (fmean(run[name] for run in runs) for name in ("env_steps", "cpu_minutes"))
            scores = "; ".join(f"{run['score']:,.0f}" for run in runs)
            cells.append(f"{scores} ({steps / 1000:.0f}k steps, {minutes:.0f} min)")
        print(f"| `{algorithm}` | {' | '.join(cells)} | {fmean(shares):.2f} |", flush=True)


if __name__ == "__main__":
    main()
