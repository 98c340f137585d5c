"""Who runs each work of speed.py, and the heats that pick their settings."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from peers.catalogue import PEERS, install
from tables import SOLVING, hardware
from timing import Failed, Timing, timed

HERE = Path(__file__).parent
HEAT_SECONDS = 3
CLOSE = 1.1  # times the cost of a library's best setting
IN_REACH = 1.25  # times the cost of the fastest peer


class Contender(NamedTuple):
    name: str
    command: list[object]
    settings: tuple[str, ...]

    def run(self, work: str, setting: str, seconds: float, seed: int, weighed: bool = False) -> Timing:
        timing = timed([*self.command, work, setting, seed if work == SOLVING else seconds], weighed)
        print(f"{work}, {self.name}, {setting}: {timing.rate:,.0f}/s, {timing.whole_seconds:.1f} s", file=sys.stderr)
        return timing


Heats = dict[str, dict[str, Timing]]
"""By contender, each setting's middle heat, the best first."""


def ours(work: str) -> list[Contender]:
    names = {"Trouper": "default", "Trouper on Ray": "ray"} if work == SOLVING else {"Trouper": "ray"}
    return [Contender(name, [sys.executable, HERE / "ours.py"], (setting,)) for name, setting in names.items()]


def peers(work: str, venvs: Path) -> list[Contender]:
    running = [peer for peer in PEERS if work in peer.settings]
    return [Contender(peer.name, [install(peer, venvs), peer.script], peer.settings[work]) for peer in running]


def heats(work: str, field: list[Contender]) -> Heats:
    """Noise can reverse one heat, so close settings get three, unless their library is far behind another."""
    found = {own.name: {setting: list[Timing]() for setting in own.settings} for own in field}
    cost = partial(_cost, work)

    def ranking(name: str) -> dict[str, Timing]:
        middles = {setting: sorted(own, key=cost)[len(own) // 2] for setting, own in found[name].items() if own}
        if not middles:
            sys.exit(f"{name} ran {work} with none of its settings")
        return dict(sorted(middles.items(), key=lambda heat: cost(heat[1])))

    rivals = [(own, setting) for own in field for setting in own.settings]
    for seed in range(100, 103):
        for own, setting in rivals:
            try:
                found[own.name][setting].append(own.run(work, setting, HEAT_SECONDS, seed, weighed=True))
            except Failed as failure:
                print(failure, file=sys.stderr)
        least, rivals = {name: min(map(cost, ranking(name).values())) for name in found}, []
        for own in field:
            close = [setting for setting, heat in ranking(own.name).items() if cost(heat) < CLOSE * least[own.name]]
            if len(close) > 1 and least[own.name] < IN_REACH * min(least.values()):
                rivals += [(own, setting) for setting in close]
    return {name: ranking(name) for name in found}


def peers_heats(work: str, venvs: Path) -> Heats:
    """They are kept beside the peers' environments, for as long as the hardware and the catalogue stay the same."""
    key = repr([hardware(), [(peer.requirements, peer.settings[work]) for peer in PEERS if work in peer.settings]])
    file = venvs / f"{work}.json"
    if not (file.exists() and key in json.loads(file.read_text())):
        file.write_text(json.dumps({key: heats(work, peers(work, venvs))}))
    kept = json.loads(file.read_text())[key]
    return {name: {setting: Timing(*heat) for setting, heat in own.items()} for name, own in kept.items()}


def in_reach(work: str, picked: Heats) -> set[str]:
    """Names the peers that could be the fastest. Stable-Baselines3 is the usual yardstick for the time to solve."""
    costs = {name: _cost(work, next(iter(own.values()))) for name, own in picked.items()}
    near = {name for name, cost in costs.items() if cost < IN_REACH * min(costs.values())}
    return near | {"SB3"} if work == SOLVING else near


def _cost(work: str, timing: Timing) -> float:
    return timing.whole_seconds if work == SOLVING else 1 / timing.rate
