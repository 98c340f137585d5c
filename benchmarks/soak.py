"""Watches the memory of all of a run's processes: over a long run, and as a job grows tenfold. For Linux."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from chaos import rows

SOAKS = {
    "impala": "env=CartPole-v1 algorithm=impala",
    "sac": "env=Pendulum-v1 algorithm=sac replay.prioritized=true replay.capacity=5000 checkpoint.every_steps=5000",
}
USUAL = "env=CartPole-v1 algorithm=ppo rollout.length=128"
SIZES = {"Usual": (4, 16, 20), "10x envs": (4, 160, 20), "10x shards": (40, 16, 20), "10x steps": (4, 16, 200)}


class Watched(NamedTuple):
    megabytes: list[float]  # while it trained
    spilled: int  # files
    summary: dict[str, float]
    rows: list[dict[str, float]]

    def median(self, start: float, end: float) -> float:
        """Of the memory between these fractions of the training."""
        return statistics.median(self.megabytes[int(start * len(self.megabytes)) : int(end * len(self.megabytes))])


def bytes_held(process: psutil.Process, with_libraries: bool) -> int:
    """Its share of the libraries' pages changes whenever any other process loads them or ends."""
    sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text()))
    return 1024 * (int(sizes.get("Pss", 0)) - (0 if with_libraries else int(sizes.get("Pss_File", 0))))


def watch(words: str, pause: float = 1, with_libraries: bool = True) -> Watched:
    """Memory is the sum of the processes' proportional set sizes, so the object store counts once."""
    megabytes, spilled = [], set[Path]()
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "trouper", "train", *words.split(), "--out", out]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            while run.poll() is None:
                with suppress(psutil.Error, OSError):
                    family = [run, *run.children(recursive=True)]
                    if Path(out, "metrics.jsonl").stat().st_size:
                        megabytes.append(sum(bytes_held(process, with_libraries) for process in family) / 1e6)
                    for head in (process for process in family if "trouper.runtime.head" in process.cmdline()):
                        spilled |= set(Path(head.cwd()).glob("**/ray_spilled_objects*/*"))
                time.sleep(pause)
        if run.returncode:
            sys.exit(f"failed: {words}")
        summary = json.loads(Path(out, "summary.json").read_text())
        return Watched(megabytes, len(spilled), summary, rows(Path(out, "metrics.jsonl")))


def soak(name: str, minutes: float) -> None:
    run = watch(f"{SOAKS[name]} steps=1e12 stop.minutes={minutes}")
    warm, last, spilled, summary = run.median(0.2, 0.25), run.median(0.95, 1), run.spilled, run.summary
    print("| Job | Steps | After warm-up | At the end | Growth | Spilled files |\n|---|---|---|---|---|---|")
    print(f"| {name} | {summary['env_steps']:,} | {warm:.0f} MB | {last:.0f} MB | {last / warm - 1:.1%} | {spilled} |")
    sys.exit(last > 1.05 * warm or spilled > 0)


def scale(repeats: int) -> None:
    def cost(shards: int, envs: int, rounds: int) -> tuple[float, float]:
        steps = shards * envs * 128 * rounds
        run = watch(f"{USUAL} rollout.shards={shards} rollout.envs_per_shard={envs} steps={steps}")
        return run.summary["seconds"], max(run.megabytes)

    turns = [[cost(*size) for size in SIZES.values()] for _ in range(repeats)]
    print("| Job | Time | Peak memory |\n|---|---|---|")
    for i, name in enumerate(SIZES):
        ratios = (statistics.median(turn[i][kind] / turn[0][kind] for turn in turns) for kind in (0, 1))
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=[*SOAKS, "scale"])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.what == "scale":
        scale(options.repeats)
    else:
        soak(options.what, options.minutes)


if __name__ == "__main__":
    main()
