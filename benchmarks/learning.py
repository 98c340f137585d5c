"""Trains the default settings and the recipes on several seeds, and fails if one misses its score."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TARGETS = {
    "env=CartPole-v1 algorithm=ppo steps=500k": 475,
    "env=Acrobot-v1 algorithm=ppo steps=500k": -100,
    "env=CartPole-v1 algorithm=impala steps=2M": 475,
    "env=Acrobot-v1 algorithm=impala steps=2M": -100,
    "env=Pendulum-v1 algorithm=sac steps=20k": -200,
    "env=Pendulum-v1 algorithm=td3 steps=20k": -200,
    "env=CartPole-v1 algorithm=dqn steps=150k": 475,
    "env=CartPole-v1 algorithm=sac steps=150k": 475,
    "ppo-cartpole": 475,
    "impala-cartpole": 475,
    "ppo-pendulum": -200,
    "ppo-tensor-cartpole": 475,
    "a2c-cartpole": 475,
    "dqn-cartpole": 475,
    "sac-cartpole": 475,
    "apex-cartpole": 475,
    "ddpg-pendulum": -200,
}


def trouper(*words: str) -> str:
    done = subprocess.run([sys.executable, "-m", "trouper", *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def scores(job: str, seed: int, overrides: list[str]) -> tuple[float, float]:
    """The final weights' mean return over 100 new episodes, and that of the last 100 training episodes."""
    with tempfile.TemporaryDirectory() as out:
        trouper("train", *job.split(), f"seed={seed}", *overrides, "--out", out)
        evaluation = json.loads(trouper("eval", out, "--episodes", "100", "--json"))
        return evaluation["mean_return"], json.loads(Path(out, "summary.json").read_text())["mean_return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as resources.actors=0")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    options = parser.parse_args()
    missed = []
    print("| `trouper train ...` | Target | Evaluation, by seed | Training, by seed |\n|---|---|---|---|")
    for job, target in TARGETS.items():
        if not re.search(options.only, job):
            continue
        evaluated, trained = zip(*(scores(job, seed, options.overrides) for seed in options.seeds), strict=True)
        cells = (", ".join(f"{score:.0f}" for score in column) for column in (evaluated, trained))
        print(f"| `{job}` | {target} | {' | '.join(cells)} |", flush=True)
        if min(evaluated) < target:
            missed.append(job)
    if missed:
        sys.exit(f"below target: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
