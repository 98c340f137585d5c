"""Trains each algorithm and extension on the task that it is known for, and fails if one misses its score.

A row's score is the final policy's mean over 100 new episodes. Rows that name another are judged against that one.
"""

import argparse
import json
import operator
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from learning import trouper

HERE = "resources.actors=0"


class Row(NamedTuple):
    job: str  # the words after `trouper train`, in which a capital word stands for a folder
    target: float | str | None = None  # or the row whose mean it must beat
    passes: Callable[[float, float], bool] = operator.ge
    metric: str = "mean_return"


def within_a_tenth(score: float, other: float) -> bool:
    return score >= other - 0.1 * abs(other)


ROWS = {
    "pqn": Row("pqn-cartpole", 475),
    "ppg": Row("ppg-cartpole", 475),
    "pqn-minatar": Row("pqn-minatar", 28),
    "rpo": Row("rpo-pendulum", -200),
    "rnd": Row("rnd-multiroom", 0.5),
    "rnd-control": Row("rnd-multiroom exploration.rnd=false", 0.05, operator.le),
    "noise": Row("sac-mountaincar", 90),
    "sac-hopper": Row("env=Hopper-v5 algorithm=sac steps=100k"),
    "tqc": Row("tqc-hopper", "sac-hopper", operator.gt),
    "crossq": Row("crossq-hopper", "sac-hopper", operator.gt),
    "flashsac": Row("flashsac-pendulum", -200),
    "redq": Row("redq-pendulum", -200),
    "droq": Row("droq-pendulum", -200),
    "rainbow": Row("rainbow-cartpole", 475),
    "qrdqn": Row("qrdqn-cartpole", 475),
    "her-maze": Row("sac-her-pointmaze", 0.9, metric="final_info/success"),
    "her-bits": Row("dqn-her-bitflip", 0.9, metric="success_rate"),
    "her-control": Row("dqn-her-bitflip replay.hindsight=false", 0.05, operator.le, "success_rate"),
    "r2d2": Row("r2d2-cartpole", 450),
    "recurrent-sac": Row("sac-recurrent-pendulum", -250),
    "transformer": Row("ppo-repeat-previous", 0.5),
    "transformer-control": Row("ppo-repeat-previous network.memory=gru network.transformer={}", 0.5, operator.lt),
    "iql": Row("iql-pendulum dataset=MIXED", -300),
    "cql": Row("cql-pendulum dataset=MIXED", -300),
    "td3_bc": Row("td3_bc-pendulum dataset=MIXED", -300),
    "dt": Row("dt-pendulum dataset=MIXED", -300),
    "bc": Row("bc-pendulum dataset=EXPERT", -160),
    "bc-control": Row("bc-pendulum dataset=MIXED", -300, operator.lt),
    "teacher": Row(
        "sac-pendulum env.id=null env.factory=trouper.recipes.tasks:split_velocity env.kwargs.task=Pendulum-v1"
    ),
    "distill": Row("distill-pendulum algorithm.teacher=TEACHER", "teacher", within_a_tenth),
}


def datasets(folder: Path) -> list[str]:
    """Records 100 episodes of `sac-pendulum`, and 100 sampled ones of a run of 1,000 steps."""
    for name, keys, flags in (("good", [], []), ("poor", ["steps=1000"], ["--stochastic"])):
        if not (folder / f"{name}-data").exists():
            trouper("train", "sac-pendulum", *keys, HERE, "--out", str(folder / name))
            trouper("eval", str(folder / name), "--episodes", "100", "--record", str(folder / f"{name}-data"), *flags)
    return [str(folder / f"{name}-data") for name in ("good", "poor")]


def score(name: str, seed: int, folder: Path) -> float:
    """A run that the folder has scored already is not trained again."""
    row, run = ROWS[name], folder / f"{name}-{seed}"
    if not (saved := run / "score.json").exists():
        words = row.job.split()
        if "dataset=" in row.job:
            good, poor = datasets(folder)
            words = [word.replace("MIXED", json.dumps([good, poor])).replace("EXPERT", good) for word in words]
        if "TEACHER" in row.job:
            score("teacher", seed, folder)
            words = [word.replace("TEACHER", str(folder / f"teacher-{seed}")) for word in words]
        trouper("train", *words, f"seed={seed}", HERE, "--out", str(run))
        saved.write_text(trouper("eval", str(run), "--episodes", "100", "--json", "tracking.info=true"))
    return float(json.loads(saved.read_text())[row.metric])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", default="", help="a regular expression that picks rows by their names")
    parser.add_argument("--out", type=Path, help="keeps the runs there")
    options, missed = parser.parse_args(), []
    print("| Row | `trouper train ...` | Target | By seed |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.out or Path(scratch)).absolute()
        for name, row in ((name, row) for name, row in ROWS.items() if re.search(options.only, name)):
            scores = [score(name, seed, folder) for seed in options.seeds]
            print(f"| {name} | `{row.job}` | {row.target} | {', '.join(f'{own:.4g}' for own in scores)} |", flush=True)
            if isinstance(row.target, str):
                has_passed = row.passes(fmean(scores), fmean(score(row.target, seed, folder) for seed in options.seeds))
            else:
                has_passed = row.target is None or all(row.passes(own, row.target) for own in scores)
            missed += [] if has_passed else [name]
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
