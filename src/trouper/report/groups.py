"""Grouping one env's runs by what differs between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from trouper.arrays import Array
from trouper.report.runs import Run
from trouper.report.statistics import Estimate, estimate

_ALGORITHM, _POINTS = "algorithm.name", 200


@dataclass(frozen=True)
class Group:
    """Runs of the same job, but for the seed and for where it ran."""

    label: str
    runs: list[Run]

    def final_scores(self, metric: str) -> list[float]:
        """One for each seed that has finished. Runs of one seed are a single sample, so they give their mean."""
        by_seed: dict[str, list[float]] = {}
        for run in self.runs:
            if (score := run.final(metric)) is not None:
                by_seed.setdefault(run.seed, []).append(score)
        return [fmean(scores) for scores in by_seed.values()]

    def final(self, metric: str) -> Estimate | None:
        scores = self.final_scores(metric)
        return Estimate(*(column[0] for column in estimate(np.array([scores])))) if scores else None

    def curves(self, across: str, metric: str) -> list[Array]:
        return [curve for run in self.runs if len(curve := run.curve(across, metric))]

    def curve(self, across: str, metric: str) -> tuple[Array, Estimate] | None:
        """Only where all of its runs have values. Beyond, it would be a curve of the survivors."""
        if not (curves := self.curves(across, metric)):
            return None
        first, last = max(curve[0, 0] for curve in curves), min(curve[-1, 0] for curve in curves)
        if first > last:
            return None
        places = np.linspace(first, last, _POINTS if first < last else 1)
        by_seed: dict[str, list[Array]] = {}
        for run in self.runs:
            if len(curve := run.curve(across, metric)):
                by_seed.setdefault(run.seed, []).append(np.interp(places, *curve.T))
        return places, estimate(np.stack([np.mean(own, 0) for own in by_seed.values()], 1))


def differing(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]


def grouped(runs: Sequence[Run]) -> list[Group]:
    """A label leaves out the keys that differ only between algorithms, which would be most."""
    alike: dict[frozenset[tuple[str, str]], list[Run]] = {}
    for run in runs:
        alike.setdefault(frozenset(run.settings.items()), []).append(run)
    algorithms = {run.settings.get(_ALGORITHM, "") for run in runs}
    keys = {name: differing([run for run in runs if run.settings.get(_ALGORITHM, "") == name]) for name in algorithms}
    groups = []
    for members in alike.values():
        settings = members[0].settings
        name = settings.get(_ALGORITHM, "")
        words = [f"{key.removeprefix('algorithm.')}={settings[key]}" for key in keys[name] if key in settings]
        groups.append(Group(", ".join([name] * (len(algorithms) > 1 or not words) + words), members))
    return groups
