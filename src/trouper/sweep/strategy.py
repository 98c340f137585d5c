"""What decides a sweep's runs. It keeps nothing but what `SweepState` holds, so a resume needs only that."""

import math

from trouper.sweep.definition import Definition, Values
from trouper.sweep.state import Trial


class Strategy:
    """For one cell of the grid. This one runs each seed once."""

    prunes = False

    def __init__(self, definition: Definition, cell: Values) -> None:
        self.cell, self._definition, self._seeds = cell, definition, definition.seeds(cell)

    def propose(self, trials: list[Trial]) -> list[Trial]:
        """What to run next, given the cell's trials so far. Nothing, if that has to wait or there is no more."""
        return [Trial(cell=self.cell, seed=seed) for seed in self._seeds if all(seed != own.seed for own in trials)]

    def hopeless(self, trial: Trial, trials: list[Trial]) -> list[Trial]:
        """Those to stop, now that this one has reached another rung."""
        return []


def merit(score: float | None, goal: str) -> float:
    """Higher is better."""
    return -math.inf if score is None else score if goal == "max" else -score
