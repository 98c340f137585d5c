"""The ratio of updates to env steps. It is held by counting, so nothing ever blocks on it."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction


@dataclass(frozen=True)
class RateLimiter:
    """Counts env steps and updates, and says how many updates are due."""

    warmup_steps: int
    updates_per_step: float
    steps: int = 0  # like the next, since the replay was empty
    updates: int = 0

    def owed(self, more_steps: int) -> int:
        """How many updates are due, once this many more steps have come."""
        return math.floor(max(0, self.steps + more_steps - self.warmup_steps) * self._rate) - self.updates

    def to_prefetch(self, drawn: int, this_round: int, next_round: int) -> int:
        """The most minibatches that the next round can use, when this one has `drawn` and hasn't been counted.

        The rounds' sizes are upper limits, since steps that only reset an env don't count.
        """
        shortfall = max(0, self.owed(this_round) - drawn)
        return min(self.owed(this_round + next_round), math.ceil(next_round * self._rate) + shortfall)

    def after(self, steps: int, updates: int) -> "RateLimiter":
        return replace(self, steps=self.steps + steps, updates=self.updates + updates)

    @property
    def _rate(self) -> Fraction:
        return Fraction(str(self.updates_per_step))  # as written: in floats, 0.29 * 100 is below 29
