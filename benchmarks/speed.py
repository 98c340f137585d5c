"""Times Trouper and its peers on the same works, one run at a time, and writes the tables in docs/benchmarks.md.

Short heats pick each peer's best setting, and weigh its memory. Then everyone runs in turns.
Each work's runs are kept as it ends, so some works can be run again alone.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from limits import limit
from peers.catalogue import PEERS, install
from tables import SOLVING, WORKS, hardware, write_tables
from timing import Failed, Timing, timed

HERE = Path(__file__).parent
HEAT_SECONDS, CLOSE = 3, 1.3


class Contender(NamedTuple):
    name: str
    command: list[object]
    settings: tuple[str, ...]


def contenders(work: str, venvs: Path) -> list[Contender]:
    ours = {"Trouper": "ray"} | ({"Trouper in one process": "inline"} if work == SOLVING else {})
    return [Contender(name, [sys.executable, HERE / "ours.py", work], (own,)) for name, own in ours.items()] + [
        Contender(peer.name, [install(peer, venvs), peer.script, work], peer.settings[work])
        for peer in PEERS
        if work in peer.settings
    ]


def run(work: str, contender: Contender, setting: str, seconds: float, seed: int, weighed: bool = False) -> Timing:
    timing = timed([*contender.command, setting, seed if work == SOLVING else seconds], weighed)
    print(f"{work}, {contender.name}, {setting}: {timing.rate:,.0f}/s, {timing.whole_seconds:.1f} s", file=sys.stderr)
    return timing


def heats(work: str, contender: Contender) -> dict[str, Timing]:
    """Each setting's middle heat, the best first. Close rivals get three, since noise can reverse one."""
    found: dict[str, list[Timing]] = {setting: [] for setting in contender.settings}

    def cost(timing: Timing) -> float:
        return timing.whole_seconds if work == SOLVING else 1 / timing.rate

    rivals = list(found)
    for seed in range(100, 103):
        for setting in rivals:
            try:
                found[setting].append(run(work, contender, setting, HEAT_SECONDS, seed, weighed=True))
            except Failed as failure:
                print(failure, file=sys.stderr)
        middles = {setting: sorted(own, key=cost)[len(own) // 2] for setting, own in found.items() if own}
        if not middles:
            sys.exit(f"{contender.name} ran {work} with none of its settings")
        least = min(map(cost, middles.values()))
        if len(rivals := [setting for setting, own in middles.items() if cost(own) < CLOSE * least]) == 1:
            break
    return dict(sorted(middles.items(), key=lambda heat: cost(heat[1])))


def race(work: str, venvs: Path, seconds: float, repeats: int) -> dict[str, Any]:
    field = contenders(work, venvs)
    results: dict[str, Any] = {own.name: {"heats": heats(work, own), "runs": []} for own in field}
    for seed in range(1, repeats + 1):
        for own in field:
            result = results[own.name]
            result["runs"].append(run(work, own, next(iter(result["heats"])), seconds, seed))
    return {"hardware": hardware(), "limit": limit(work), "contenders": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"by default all: {', '.join(WORKS)}")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--venvs", type=Path, default=HERE.parent / ".venv-peers", help="for the peers' environments")
    parser.add_argument("--results", type=Path, default=HERE / "speed.json")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs/benchmarks.md")
    options = parser.parse_args()
    if unknown := set(options.works) - WORKS.keys():
        parser.error(f"there is no work {min(unknown)}; choose from {', '.join(WORKS)}")
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for work in options.works or WORKS:
        results[work] = race(work, options.venvs, options.seconds, options.repeats)
        options.results.write_text(json.dumps(results) + "\n")
        write_tables(options.page, json.loads(options.results.read_text()))


if __name__ == "__main__":
    main()
