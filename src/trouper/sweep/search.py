"""Optuna's tree-structured Parzen estimator and its median pruner. A candidate's score is the mean over the seeds."""

import warnings
from statistics import fmean
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import FrozenTrial, TrialState, create_trial

from trouper.randomness import derive_seed
from trouper.sweep.definition import Definition, Values
from trouper.sweep.space import Dimension
from trouper.sweep.state import Trial
from trouper.sweep.strategy import Strategy

_AT_RANDOM, _COMPLETE_BEFORE_PRUNING, _FIRST_RUNG_TO_PRUNE_AT = 5, 3, 3
_HOPELESS_AFTER = 10  # candidates, if every one has failed


class Search(Strategy):
    def __init__(self, definition: Definition, cell: Values) -> None:
        super().__init__(definition, cell)
        assert definition.settings.search
        self._settings, self._space = definition.settings.search, definition.space
        self._distributions = {name: _distribution(dimension) for name, dimension in self._space.items()}
        self.prunes = self._settings.pruning
        optuna.logging.set_verbosity(optuna.logging.WARNING)

    def propose(self, trials: list[Trial]) -> list[Trial]:
        """The first candidate has the job's own values."""
        number = len({trial.candidate for trial in trials})
        if number >= self._settings.trials or (number >= _HOPELESS_AFTER and all(t.state == "failed" for t in trials)):
            return []
        drawn = self._study(trials).ask(self._distributions).params
        values = {n: own.values[drawn[n]] if own.values else own.nearest(drawn[n]) for n, own in self._space.items()}
        values |= {} if number else self._definition.own_values(self.cell)
        return [Trial(cell=self.cell, settings=values, seed=seed, candidate=number) for seed in self._seeds]

    def hopeless(self, trial: Trial, trials: list[Trial]) -> list[Trial]:
        study, fellows = self._study(trials), [own for own in trials if own.candidate == trial.candidate]
        return [own for own in fellows if not own.ended] if study.pruner.prune(study, self._frozen(fellows)) else []

    def _study(self, trials: list[Trial]) -> optuna.Study:
        candidates: dict[int | None, list[Trial]] = {}
        for trial in trials:
            candidates.setdefault(trial.candidate, []).append(trial)
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            seed = derive_seed(self._seeds[0], "search", len(candidates)) % 2**32
            sampler = optuna.samplers.TPESampler(n_startup_trials=_AT_RANDOM, seed=seed, constant_liar=True)
        study = optuna.create_study(
            sampler=sampler,
            pruner=optuna.pruners.MedianPruner(_COMPLETE_BEFORE_PRUNING, _FIRST_RUNG_TO_PRUNE_AT),
            direction="maximize" if self._definition.settings.goal == "max" else "minimize",
        )
        study.add_trials(map(self._frozen, candidates.values()))
        return study

    def _frozen(self, runs: list[Trial]) -> FrozenTrial:
        states, scores = {run.state for run in runs}, [run.score for run in runs if run.score is not None]
        if "pruned" in states:
            state = TrialState.PRUNED
        elif not all(run.ended for run in runs):
            state = TrialState.RUNNING
        else:
            state = TrialState.COMPLETE if states == {"succeeded"} and len(scores) == len(runs) else TrialState.FAIL
        values = runs[0].settings
        params: dict[str, Any] = {
            name: own.values.index(values[name]) if own.values else values[name] for name, own in self._space.items()
        }
        shared = sorted(set.intersection(*(set(run.rungs) for run in runs)))
        return create_trial(
            state=state,
            value=fmean(scores) if state == TrialState.COMPLETE else None,
            params=params,
            distributions=self._distributions,
            intermediate_values={rung: fmean(run.rungs[rung] for run in runs) for rung in shared},
        )


def _distribution(dimension: Dimension) -> distributions.BaseDistribution:
    if dimension.values:  # by position, since Optuna takes no lists or sections as values
        return distributions.CategoricalDistribution(range(len(dimension.values)))
    low, high = dimension.ends
    if dimension.integer:
        return distributions.IntDistribution(int(low), int(high), log=dimension.log)
    return distributions.FloatDistribution(low, high, log=dimension.log)
