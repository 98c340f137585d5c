"""Trains the MuJoCo and Atari recipes, and compares their training returns with published ones.

It goes on with any runs that it finds, stores their figures in scores.json, and redraws the docs' table and curves.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tables import END, hardware

from trouper.spec.draft import Draft
from trouper.storage.run_folder import RunFolder

HERE = Path(__file__).parent
RESULTS, DOCS = HERE / "scores.json", HERE.parent / "docs"
START, POINTS = "<!-- benchmarks/scores.py writes from here -->", 100


class Row(NamedTuple):
    published: str
    target: float
    seeds: tuple[int, ...]
    episodes: int = 100
    job: str = ""  # the row's name, unless given


UNSTICKY = (
    "ppo-pong env.kwargs.repeat_action_probability=0 steps=1.5M rollout.envs_per_shard=8 "
    "algorithm.lr.start=5e-4 algorithm.clip=0.15 algorithm.gae_lambda=0.9"
)
ROWS = {
    "ppo-hopper": Row("CleanRL 2,383", 2383, (1, 2, 3)),
    "ppo-walker2d": Row("CleanRL 2,288", 2288, (1, 2, 3)),
    "ppo-halfcheetah": Row("TorchRL 2,770", 2770, (1, 2, 3)),
    "sac-halfcheetah": Row("CleanRL 9,635; TorchRL 11,077", 11_000, (1,)),
    "ppo-pong": Row("rl_games 20.0 at 1.5M; TorchRL 20.5", 19, (1,), episodes=20),
    "ppo-pong-unsticky": Row("The same", 19, (1,), 20, UNSTICKY),
}


def train(job: list[str], run: RunFolder) -> None:
    recipe, *overrides = job
    words = ["train", recipe, *overrides, "--out", str(run.path)]
    if run.job_file.exists():
        wanted, found = Draft.of(recipe).override(overrides).job(), Draft.of(run.job_file).job()
        if not holds(found.model_dump(), wanted.model_dump(exclude_unset=True)):
            sys.exit(f"{run.path} holds another job than {recipe}'s; remove it, or choose another --out")
        words = ["resume", str(run.path)]
    if run.summary().get("status") != "succeeded":
        subprocess.run([sys.executable, "-m", "trouper", *words], check=True)


def holds(whole: Any, part: Any) -> bool:
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(holds(whole.get(key), value) for key, value in part.items())
    return bool(whole == part)


def measured(run: RunFolder, episodes: int) -> dict[str, Any]:
    summary, rows = run.summary(), [row for row in run.rows() if row.get("episode_return") is not None]
    returns = run.checkpoints.state(summary["env_steps"])["tally"]["recent_returns"]
    shown = rows[:: -max(1, len(rows) // POINTS)][::-1]
    return {
        "score": round(fmean(returns[-episodes:]), 2),
        **{key: summary[key] for key in ("env_steps", "seconds", "weights_sha256")},
        "hardware": hardware(),
        "curve": [[row["env_steps"], round(row["episode_return"], 1)] for row in shown],
    }


def write_table(results: dict[str, dict[str, Any]]) -> None:
    lines = ["| Row | Steps | Published | Mean | By seed | Minutes a run |", "|---" * 6 + "|"]
    for recipe in filter(results.__contains__, ROWS):
        row, runs = ROWS[recipe], results[recipe].values()
        mean, form = fmean(run["score"] for run in runs), ",.0f" if row.target > 100 else ".2f"
        cells = [
            f"`{recipe}`",
            f"{max(run['env_steps'] for run in runs) / 1e6:.2g}M",
            row.published,
            format(mean, form),
            "; ".join(format(run["score"], form) for run in runs),
            f"{fmean(run['seconds'] for run in runs) / 60:.1f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    machines = sorted({run["hardware"] for runs in results.values() for run in runs.values()})
    before, rest = (page := DOCS / "benchmarks.md").read_text().split(START)
    where = f"Measured on {' and on '.join(machines)}."
    page.write_text("\n".join([before + START, where, "", *lines, END + rest.split(END, 1)[1]]))


def draw(results: dict[str, dict[str, Any]]) -> None:
    recipes = list(filter(results.__contains__, ROWS))
    figure = Figure((8, 4.2), layout="constrained")
    for place, recipe in enumerate(recipes, 1):
        axes = figure.add_subplot(2, math.ceil(len(recipes) / 2), place)
        for run in results[recipe].values():
            axes.plot(*zip(*run["curve"], strict=True), linewidth=1.4)
        axes.axhline(ROWS[recipe].target, color="grey", linestyle="--", linewidth=1)
        axes.set(title=recipe, xlabel="Steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Training return", fontsize="medium")
    figure.savefig(DOCS / "images" / "scores.png", dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="+", metavar="ROW|KEY=VALUE", help=", ".join(ROWS))
    parser.add_argument("--out", type=Path, default=Path("runs/scores"), help="where the runs are kept")
    options = parser.parse_args()
    recipes, overrides = ([word for word in options.words if ("=" in word) == is_key] for is_key in (False, True))
    if not recipes or set(recipes) - ROWS.keys():
        parser.error(f"name some of: {', '.join(ROWS)}")
    found: dict[str, dict[str, Any]] = {recipe: {} for recipe in recipes}
    for recipe in recipes:
        for seed in ROWS[recipe].seeds:
            job = (ROWS[recipe].job or recipe).split()
            train([*job, *overrides, f"seed={seed}"], run := RunFolder(options.out / f"{recipe}-{seed}"))
            found[recipe][str(seed)] = measured(run, ROWS[recipe].episodes)
    means = {recipe: fmean(run["score"] for run in runs.values()) for recipe, runs in found.items()}
    print(*(f"{recipe}: {mean:,.1f}" for recipe, mean in means.items()), sep="\n")
    if all(word.startswith(("resources.actors=", "tracking.")) for word in overrides):  # Others change the result.
        results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | found
        RESULTS.write_text(json.dumps(results, separators=(",", ":")) + "\n")
        write_table(results)
        draw(results)
    if missed := [recipe for recipe, mean in means.items() if mean < ROWS[recipe].target]:
        sys.exit(f"below target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
