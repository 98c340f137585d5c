"""Checks that sweeps recover from a bad learning rate."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from learning import trouper

SWEEPS = Path(__file__).parents[1] / "examples" / "sweeps"
HERE = "resources.actors=0"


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--out", type=Path, help="keeps the runs there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        if missed := [name for seed in options.seeds for name in sweeps(folder, seed)]:
            sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
