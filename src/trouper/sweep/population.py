"""Population-based training (Jaderberg et al., 2017, arXiv:1711.09846). Each seed has a population of its own.

A generation waits for all of its members, so the result doesn't depend on how many of them run at once.
"""

import math

import numpy as np

from trouper.randomness import stream
from trouper.sweep.definition import Definition, Values
from trouper.sweep.state import Trial
from trouper.sweep.strategy import Strategy, merit

_BETWEEN_SEEDS = 1000  # of the first generation's members


class Population(Strategy):
    def __init__(self, definition: Definition, cell: Values) -> None:
        super().__init__(definition, cell)
        assert definition.settings.population
        self._settings, self._space = definition.settings.population, definition.space
        self._interval = self._settings.every_steps or math.ceil(definition.job(cell).steps / 10)

    def propose(self, trials: list[Trial]) -> list[Trial]:
        found = []
        for seed in self._seeds:
            newest = [trial for trial in trials if trial.seed == seed][-self._settings.size :]
            found += self._next(newest) if newest else self._first(seed)
        return found

    def _first(self, seed: int) -> list[Trial]:
        generator, size, members = stream(seed, "population", 0), self._settings.size, []
        for member in range(size):
            values = {name: dimension.draw(generator) for name, dimension in self._space.items()}
            if member == 0 or self._settings.start == "job":
                values |= self._definition.own_values(self.cell)
            keys = {"seed": seed + member * _BETWEEN_SEEDS, "stop.at_step": self._interval}
            members.append(Trial(cell=self.cell, settings=values, seed=seed, generation=0, member=member, keys=keys))
        return members

    def _next(self, members: list[Trial]) -> list[Trial]:
        goal, sound = self._definition.settings.goal, [member for member in members if member.state == "succeeded"]
        if not (sound and all(m.ended for m in members) and all(m.reason == "at_step" for m in sound)):
            return []
        generation = 1 + (members[0].generation or 0)
        generator, count = stream(members[0].seed, "population", generation), self._settings.laggards * len(members)
        ranked = sorted(sound, key=lambda member: -merit(member.score, goal))
        leaders, kept = ranked[: math.ceil(count)], ranked[: len(members) - max(1, math.floor(count))]
        following = []
        for member in members:
            parent = member if member in kept else leaders[generator.integers(len(leaders))]
            end = (parent.env_steps // self._interval + 1) * self._interval
            following.append(
                Trial(
                    cell=self.cell,
                    settings=member.settings if parent is member else self._changed(parent.settings, generator),
                    seed=member.seed,
                    generation=generation,
                    member=member.member,
                    parent=parent.name,
                    keys=parent.keys | {"stop.at_step": end},
                )
            )
        return following

    def _changed(self, values: Values, generator: np.random.Generator) -> Values:
        settings, changed = self._settings, {}
        for name, dimension in self._space.items():
            redrawn, factor = generator.random() < settings.redraw, settings.factor ** generator.choice([-1.0, 1.0])
            nudged = dimension.nudged(values[name], factor)
            if nudged == values[name]:  # at an end of the range, where it would only repeat the leader's run
                nudged = dimension.nudged(values[name], 1 / factor)
            changed[name] = dimension.draw(generator) if redrawn else nudged
        return changed
