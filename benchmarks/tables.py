"""The works of speed.py, and its results as Markdown."""

import platform
import re
from pathlib import Path
from statistics import median
from typing import Any

from timing import Timing, spread

from trouper.machine import usable_cpus

START, END = "<!-- benchmarks/speed.py writes from here -->", "<!-- to here -->"
SOLVING = "solve_cartpole"

WORKS = {
    "ppo_cartpole": "PPO, CartPole",
    "ppo_halfcheetah": "PPO, HalfCheetah",
    "impala_cartpole": "IMPALA, CartPole",
    "impala_pong": "IMPALA, Pong",
    "sac_halfcheetah": "SAC, HalfCheetah",
    "sac_pendulum": "SAC, Pendulum",
    "dqn_cartpole": "DQN, CartPole",
    "gae": "GAE",
    "collect_vmas": "Collection, VMAS",
    SOLVING: "Solving CartPole",
}


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = next(iter(re.findall(r"model name\s*: (.*)", info)), platform.machine())
    features = [word for flag, word in (("avx2", "AVX2"), ("avx512f", "AVX-512"), ("bf16", "bf16")) if flag in info]
    return f"{usable_cpus()} cores of {name} ({', '.join(features)})"


def write_tables(page: Path, results: dict[str, Any]) -> None:
    comparisons = ["| Work | Fastest peer | Times as fast | Limit | Share of it |", "|---" * 5 + "|"]
    details = [
        "| Work | Library | Setting | Steps/s, or seconds | Updates for 1,000 steps | Peak MB |",
        "|---" * 6 + "|",
    ]
    for work in filter(results.__contains__, WORKS):
        comparisons += _comparisons(work, results[work])
        details += _details(work, results[work])
    where = " ".join(_where(results, own) for own in sorted({result["hardware"] for result in results.values()}))
    before, rest = page.read_text().split(START)
    page.write_text("\n".join([before + START, where, "", *comparisons, "", *details, END + rest.split(END, 1)[1]]))


def _where(results: dict[str, Any], hardware: str) -> str:
    works = [f"`{work}`" for work in WORKS if results.get(work, {}).get("hardware") == hardware]
    return f"Measured on {hardware}" + ("." if len(works) == len(results) else f": {', '.join(works)}.")


def _runs(contender: dict[str, Any]) -> list[Timing]:
    """A peer that was too slow to take turns has only its best heat."""
    return [Timing(*run) for run in contender["runs"] or [next(iter(contender["heats"].values()))]]


def _speeds(work: str, contender: dict[str, Any]) -> list[float]:
    return [1 / run.whole_seconds if work == SOLVING else run.rate for run in _runs(contender)]


def _comparisons(work: str, result: dict[str, Any]) -> list[str]:
    speeds = {name: _speeds(work, own) for name, own in result["contenders"].items() if own["runs"]}
    ours = [name for name in speeds if name.startswith("Trouper")]
    peer, limit, rows = max(speeds.keys() - ours, key=lambda name: median(speeds[name])), result["limit"], []
    for name in ours:
        ratios = [own / other for own, other in zip(speeds[name], speeds[peer], strict=True)]
        share, shown = (limit, f"{limit:.1f} s") if work == SOLVING else (1 / limit, f"{_rounded(limit)}/s")
        cells = [WORKS[work] + name.removeprefix("Trouper"), peer, spread(ratios, ".2f"), shown]
        rows.append(f"| {' | '.join(cells)} | {median(speeds[name]) * share:.0%} |")
    return rows


def _details(work: str, result: dict[str, Any]) -> list[str]:
    rows = list[str]()
    for name, contender in result["contenders"].items():
        runs, speeds = _runs(contender), _speeds(work, contender)
        setting, heat = next(iter(contender["heats"].items()))
        values, show = ([1 / own for own in speeds], "{:.1f} s".format) if work == SOLVING else (speeds, _rounded)
        figure = show(median(values)) + (f" ({show(min(values))} to {show(max(values))})" if len(runs) > 1 else "")
        updates = 1000 * sum(run.updates for run in runs) / sum(run.env_steps for run in runs)
        cells = [
            "" if rows else WORKS[work],
            name,
            "" if name.startswith("Trouper") else f"`{setting}`",
            figure,
            f"{updates:,.{0 if updates > 100 else 2}f}" if updates else "",
            f"{Timing(*heat).peak_bytes / 1e6:,.0f}",
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def _rounded(rate: float) -> str:
    """To three figures."""
    size, suffix = next(unit for unit in ((1e6, "M"), (1e3, "k"), (1, ""), (0, "")) if rate >= unit[0])
    return f"{float(f'{rate / (size or 1):.3g}'):g}{suffix}"
