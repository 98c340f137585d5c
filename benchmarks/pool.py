"""Times a league with one snapshot and with 200, in turns."""

import argparse
import json
import tempfile
from pathlib import Path

from timing import spread

import trouper

ROUND, SNAPSHOTS = 2 * 256 * 32, 200


def rate(snapshots: int, rounds: int, actors: int) -> float:
    """Steps/s over the last `rounds`. The large pool has filled by then, and goes on taking a snapshot each round."""
    job = trouper.Job(
        env={"source": "tensor", "id": "Pong-v0", "kwargs": {"points": 1}},
        league={"scheme": "fictitious", "snapshot_every_steps": ROUND if snapshots > 1 else 10**9, "pool_size": 200},
        rollout={"shards": 2, "envs_per_shard": 256, "length": 32},
        steps=ROUND * (SNAPSHOTS + rounds),
        resources={"actors": actors},
    )
    with tempfile.TemporaryDirectory() as out:
        trouper.train(job, out, progress=False)
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    first, *_, last = (row for row in rows if row["env_steps"] >= ROUND * SNAPSHOTS)
    assert first["league/snapshots"] == last["league/snapshots"] == snapshots
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--actors", type=int, default=2)
    options = parser.parse_args()
    turns = [[rate(size, options.rounds, options.actors) for size in (1, SNAPSHOTS)] for _ in range(options.repeats)]
    print("| Snapshots | Steps/s | Ratio |\n|---|---|---|")
    for size, rates in zip((1, SNAPSHOTS), zip(*turns, strict=True), strict=True):
        ratios = [own / turn[0] for own, turn in zip(rates, turns, strict=True)]
        print(f"| {size} | {spread(list(rates), ',.0f')} | {spread(ratios, '.2f')} |")


if __name__ == "__main__":
    main()
