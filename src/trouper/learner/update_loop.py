"""Calling an off-policy algorithm's `update` on each of a round's minibatches, and collecting what it returns."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from trouper.accel.arguments import filled, outline_of
from trouper.accel.compiling import Compiled
from trouper.accel.program import Program
from trouper.accel.series import replay_series
from trouper.arrays import mapped
from trouper.batches.joint import JointTransitions
from trouper.batches.metrics import Metrics
from trouper.batches.transitions import Transitions
from trouper.devices.context import current
from trouper.errors import JobError
from trouper.learner.sources import UpdateMethod, checked_metrics

_ERRORS = "td_errors"
_LONGEST_SERIES = 0.2  # seconds, since Ctrl-C has no effect during one

Batches = Transitions | JointTransitions


class UpdateLoop:
    """One round's updates. Where `update` is compiled for a CPU, many of them are one call, with the same result."""

    def __init__(self, update: UpdateMethod, updates_before: int, needs_errors: bool) -> None:
        self._update, self._needs_errors = update, needs_errors
        self.updates = updates_before
        self._results: dict[str, list[Tensor | float]] = defaultdict(list)  # A tensor has a row for each update.

    def run(self, batches: Batches) -> None:
        done, count = 0, len(batches.weights) // len(batches.rows)
        while done < count:
            batch = some_minibatches(batches, done, 1)
            if not (more := self._run_series(batch, batches, range(done, count))):
                self._run_one(batch)
            done += more or 1
            current().updates = self.updates = self.updates + (more or 1)

    def metrics(self) -> Metrics:
        """Averages each over the updates that gave it. Tensors stay on their device, so the host doesn't wait."""
        return {name: _mean(values) for name, values in self._results.items() if name not in (_ERRORS, "updates")}

    def errors(self) -> Tensor:
        """Gives each sample's TD error, as [updates, N]."""
        return torch.cat([own for own in self._results[_ERRORS] if isinstance(own, Tensor)]).float()

    def _run_one(self, batch: Batches) -> None:
        current().updates = self.updates + 1
        are_copies = isinstance(self._update, Compiled)  # Otherwise the next update might change them in place.
        for name, value in self._checked(self._update(batch), batch).items():
            if isinstance(value, Tensor):
                value = value[None] if are_copies else value[None].clone()
            self._results[name].append(value)

    def _run_series(self, batch: Batches, batches: Batches, left: range) -> int:
        """Replays the updates that have been recorded already, from this `batch` on. Gives how many there were."""
        if not isinstance(self._update, Compiled):
            return 0
        programs, results, seconds = list[Program](), dict[Program, Metrics](), 0.0
        outputs: dict[Program, dict[str, Tensor]] = {}
        for recording in self._update.recordings_ahead((batch,), range(self.updates + 1, self.updates + 1 + len(left))):
            program = recording.replay
            assert isinstance(program, Program)
            if program not in results:
                metrics = self._checked(filled(recording.results, iter(program.outputs)), batch)
                tensors = {name: own for name, own in metrics.items() if isinstance(own, Tensor)}
                are_alike = all(
                    own.dtype == tensors.get(name, own).dtype
                    for other in outputs.values()
                    for name, own in other.items()
                )
                if not are_alike or any(own.draws_ahead != program.draws_ahead for own in results):
                    break
                results[program], outputs[program] = metrics, tensors
            programs.append(program)
            if (seconds := seconds + program.seconds) > _LONGEST_SERIES:
                break
        if not programs:
            return 0
        outline_of(some_minibatches(batches, left.start, len(programs)), inputs := list[Tensor](), [])
        for name, stack in replay_series(programs, [own.contiguous() for own in inputs], outputs).items():
            self._results[name].append(stack)
        for program, metrics in results.items():
            for name in metrics.keys() - outputs[program].keys():
                self._results[name] += [metrics[name]] * programs.count(program)
        return len(programs)

    def _checked(self, given: object, batch: Batches) -> Metrics:
        metrics = checked_metrics(given, [_ERRORS])
        if not self._needs_errors:
            metrics.pop(_ERRORS, None)
        elif not isinstance(errors := metrics.get(_ERRORS), Tensor) or errors.shape != batch.weights.shape:
            raise JobError(
                f"with replay.prioritized, update() must return {_ERRORS!r}: a tensor [N] with each transition's error"
            )
        return metrics


def some_minibatches(batches: Batches, first: int, count: int) -> Batches:
    """Takes some of the minibatches that lie end to end. Each has an equal part of every tensor."""
    total = len(batches.weights) // len(batches.rows)

    def part(x: Any) -> Any:
        return x[len(x) // total * first : len(x) // total * (first + count)] if isinstance(x, Tensor) else x

    return mapped(part, batches)


def _mean(values: list[Tensor | float]) -> Tensor | float:
    tensors = [own for own in values if isinstance(own, Tensor)]
    if len(tensors) == len(values):
        return torch.cat(tensors).float().mean()
    return fmean(number for own in values for number in (own.tolist() if isinstance(own, Tensor) else [own]))
