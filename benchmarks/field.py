"""Who runs each work of speed.py, and the heats that pick their settings."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from peers.catalogue import PEERS, install
from tables import SOLVING, hardware
from timing import Failed, Timing, timed

HERE = Path(__file__).parent
HEAT_SECONDS, CLOSE, OUT_OF_REACH = 3, 1.3, 2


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
    names = {"Trouper": "ray"} | ({"Trouper in one process": "inline"} if work == SOLVING else {})
    return [Contender(name, [sys.executable, HERE / "ours.py"], (setting,)) for name, setting in names.items()]


def peers(work: str, venvs: Path) -> list[Contender]:
    running = [peer for peer in PEERS if work in peer.settings]
    return [Contender(peer.name, [install(peer, venvs), peer.script], peer.settings[work]) for peer in running]


def heats(work: str, field: list[Contender]) -> Heats:
    """Noise can reverse one heat, so close settings get three, unless their library is far behind another."""
    found = {own.name: {setting: list[Timing]() for setting in own.settings} for own in field}

    def cost(timing: Timing) -> float:
        return timing.whole_seconds if work == SOLVING else 1 / timing.rate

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
            if len(close) > 1 and least[own.name] < OUT_OF_REACH * min(least.values()):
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
