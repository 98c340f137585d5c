"""Times what saving and examining an env of the user's own costs, against another checkout such as a release's."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import spread

ENVS = '''
import gymnasium
import numpy as np


class Stateless(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Discrete(2)
    length = 20

    def look(self):
        self.seen = self.np_random.normal(size=4).astype(np.float32)
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward, self.time = float((self.seen[0] > 0) == action), self.time + 1
        return self.look(), reward, False, self.time == self.length, {}


class Table(Stateless):
    """Each copy has a table of 100 MB."""

    length = 1

    def __init__(self):
        self.table = np.arange(25_000_000, dtype=np.float32).reshape(-1, 4)

    def look(self):
        self.seen = self.table[self.np_random.integers(len(self.table))]
        return self.seen
'''
WORKS = {"Stateless": ["steps=400k"], "Table": ["steps=200k", "rollout.shards=2", "rollout.envs_per_shard=8"]}


def run(source: Path, env: str, actors: int) -> tuple[float, float, float]:
    """Steps a second, seconds of the command that were not spent on training, and the last checkpoint's megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "envs.py").write_text(ENVS)
        words = ["train", f"env.factory=envs:{env}", *WORKS[env], f"resources.actors={actors}", "--out", "run"]
        environment, started = os.environ | {"PYTHONPATH": str(source.absolute())}, time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "trouper", *words], cwd=folder, env=environment, check=True, capture_output=True
        )
        seconds = time.perf_counter() - started
        summary = json.loads(Path(folder, "run/summary.json").read_text())
        size = sum(file.stat().st_size for file in max(Path(folder, "run/checkpoints").glob("step-*")).iterdir())
    return summary["steps_per_second"], seconds - summary["seconds"], size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the src folder of the other checkout")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--actors", type=int, default=0)
    options = parser.parse_args()
    sources = Path(__file__).parents[1] / "src", options.other
    print("| Env | Steps/s | Over the other's | Seconds more to start | Checkpoint, MB |\n|---|---|---|---|---|")
    for env in WORKS:
        turns = [[run(source, env, options.actors) for source in sources] for _ in range(options.repeats)]
        cells = (
            spread([own[0] for own, _ in turns], ",.0f"),
            spread([own[0] / other[0] for own, other in turns], ".2f"),
            spread([own[1] - other[1] for own, other in turns], ".2f"),
            spread([own[2] for own, _ in turns], ".1f"),
        )
        print(f"| {env} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
