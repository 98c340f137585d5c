"""Times Trouper and its peers on the same works, one run at a time, and writes the tables in docs/benchmarks.md.

Short heats pick each peer's best setting, and weigh its memory. Then Trouper and the quickest peers run in turns.
Each work's runs are kept as it ends, so some works can be run again alone.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from field import heats, in_reach, ours, peers, peers_heats
from limits import limit
from tables import WORKS, hardware, write_tables

HERE = Path(__file__).parent


def race(work: str, venvs: Path, seconds: float, repeats: int) -> dict[str, Any]:
    of_peers = peers_heats(work, venvs)
    picked, rivals = heats(work, ours(work)) | of_peers, in_reach(work, of_peers)
    results: dict[str, Any] = {name: {"heats": own, "runs": []} for name, own in picked.items()}
    for seed in range(1, repeats + 1):
        for own in [*ours(work), *(peer for peer in peers(work, venvs) if peer.name in rivals)]:
            results[own.name]["runs"].append(own.run(work, next(iter(picked[own.name])), seconds, seed))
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
