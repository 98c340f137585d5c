"""Checks that sweeps recover from a bad learning rate, and that BC and IQL learn from Pendulum's datasets."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import gymnasium
from learning import trouper

from trouper import load_policy

SWEEPS = Path(__file__).parents[1] / "examples" / "sweeps"
HERE, UPDATES = "resources.actors=0", "steps=10k"


def sweeps(folder: Path, seed: int) -> list[str]:
    """Scores are training returns over the last 100 episodes."""
    missed = []
    for name in ("search", "population"):
        started, out = time.monotonic(), folder / f"{name}-{seed}"
        best, *_ = json.loads(
            trouper("sweep", str(SWEEPS / f"{name}.yaml"), f"seed={seed}", "--out", str(out), "--json")
        )
        seconds, trials = time.monotonic() - started, json.loads((out / "sweep.json").read_text())["trials"]
        pruned = sum(trial["state"] == "pruned" for trial in trials)
        print(f"{name}, seed {seed}: {best['score']:.1f} with {best['settings']}; {pruned} pruned; {seconds:.0f} s")
        missed += [name] * (best["score"] < 475)
    bad = folder / f"bad-{seed}"
    trouper("train", "env=CartPole-v1", "algorithm.lr=1e-6", "steps=300k", f"seed={seed}", HERE, "--out", str(bad))
    print(f"the bad rate alone: {(score := json.loads((bad / 'summary.json').read_text())['mean_return']):.1f}")
    return missed + ["the bad rate is not bad"] * (score >= 100)


def played(run: Path) -> float:
    """On 100 starts that no dataset holds, and the same for every policy."""
    env, policy, returns = gymnasium.make("Pendulum-v1"), load_policy(run), []
    for seed in range(100):
        (observation, _), over, total = env.reset(seed=seed), False, 0.0
        while not over:
            observation, reward, _, over, _ = env.step(policy.act(observation))
            total += float(reward)
        returns.append(total)
    return fmean(returns)


def offline(folder: Path, seed: int) -> list[str]:
    expert, novice, good, poor = (folder / name for name in ("expert", "novice", "good-data", "poor-data"))
    for run, data, job, flags in (
        (expert, good, ["sac-pendulum"], []),
        (novice, poor, ["sac-pendulum", "steps=1000"], ["--stochastic"]),
    ):
        if not run.exists():
            trouper("train", *job, HERE, "--out", str(run))
        if not data.exists():
            trouper("eval", str(run), "--episodes", "100", "--record", str(data), *flags)
    scores = {"expert": played(expert)}
    for name, algorithm, data in (
        ("bc", "bc", [good]),
        ("mixed bc", "bc", [good, poor]),
        ("mixed iql", "iql", [good, poor]),
    ):
        run, names = folder / f"{name}-{seed}", json.dumps([*map(str, data)])
        trouper("train", f"algorithm={algorithm}", f"dataset={names}", UPDATES, f"seed={seed}", HERE, "--out", str(run))
        scores[name] = played(run)
    print(f"seed {seed}: " + ", ".join(f"{name} {score:.1f}" for name, score in scores.items()))
    return ["bc"] * (scores["bc"] < 1.1 * scores["expert"]) + ["iql"] * (scores["mixed iql"] <= scores["mixed bc"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["sweeps", "offline"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--out", type=Path, help="keeps the runs there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        check, folder = {"sweeps": sweeps, "offline": offline}[options.part], options.out or Path(scratch)
        if missed := [name for seed in options.seeds for name in check(folder, seed)]:
            sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
