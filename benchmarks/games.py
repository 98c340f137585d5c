"""Trains the recipes for several agents, and fails if one misses its target by an outside measure."""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import judges

import trouper

# Each recipe's judge, and the range that it must give.
TARGETS = {
    "league-tictactoe": (judges.lost_lines, 0, 0),
    "league-kuhn": (judges.exploitability, 0, 0.004),
    "league-leduc": (judges.exploitability, 0, 0.10),
    "league-leduc-long": (judges.exploitability, 0, 0.06),
    "default-kuhn": (judges.exploitability, 0, 0.02),
    "default-leduc": (judges.exploitability, 0, 0.25),
    "default-tictactoe": (judges.lost_lines, 0, 0),
    "league-pong": (judges.pong_wins, 0.9, 1),
    "league-connect-four": (judges.score_against_mcts, 0.7, 1),
    "mappo-spread": (judges.gap_closed, 0.8, float("inf")),
    "mappo-spread-vmas": (judges.gap_closed, 0.8, float("inf")),
    "maddpg-spread": (judges.gap_closed, 0.8, float("inf")),
    "mappo-foraging": (judges.team_return, 0.9, 1),
    "qmix-two-step": (judges.two_step_return, 8, 8),
    "vdn-two-step": (judges.two_step_return, 7, 7),
}
UNTUNED = {
    "default-kuhn": {"env": {"source": "openspiel", "id": "kuhn_poker"}, "league": {}, "steps": "2M"},
    "default-leduc": {"env": {"source": "openspiel", "id": "leduc_poker"}, "league": {}, "steps": "2M"},
    "default-tictactoe": {"env": {"source": "pettingzoo", "id": "classic/tictactoe-v3"}, "league": {}, "steps": "500k"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", default="", help="a regular expression that picks recipes")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options, missed = parser.parse_args(), set()
    print("| Recipe | Seed | Measure | Target | Measured | Seconds |\n|---|---|---|---|---|---|")
    for recipe, (judge, least, most) in TARGETS.items():
        for seed in options.seeds if re.search(options.only, recipe) else ():
            with tempfile.TemporaryDirectory() as scratch:
                run, started = (options.keep or Path(scratch)) / f"{recipe}-{seed}", time.perf_counter()
                job = UNTUNED.get(recipe, recipe)
                trouper.train(job, run, overrides=[f"seed={seed}", *options.overrides], progress=False)
                seconds, found = time.perf_counter() - started, judge(run)
            print(
                f"| `{recipe}` | {seed} | {judge.__name__} | {least:g} to {most:g} | {found:.3g} | {seconds:.0f} |",
                flush=True,
            )
            missed |= set() if least <= found <= most else {recipe}
    if missed:
        sys.exit(f"missed: {', '.join(sorted(missed))}")


if __name__ == "__main__":
    main()
