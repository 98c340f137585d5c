"""Finding out whether an env repeats, whether it is the same in every process, and whether its copies can share one.

The work is done in new processes, which start while the runner starts its workers. Nothing that a second copy of a
simulator does can then harm the runner.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from trouper.envs import experiments
from trouper.envs.child import Child, ChildFailed
from trouper.envs.dependencies import Dependencies
from trouper.envs.experiments import Course, Setting
from trouper.envs.playing import Trace
from trouper.envs.probe import Findings
from trouper.envs.source import EnvSource
from trouper.errors import JobError
from trouper.spaces import Mismatch

_FIRST_HASH_SEED = 1
_OTHER_HASH_SEEDS = (2, 3, 4, 5)  # for code that builds sets, since two orders of a small set are often the same
_LIGHT_SECONDS = 0.5  # An env that builds and plays so quickly is examined in all of those processes at once.
_FURTHER_PLAYS = 8
_IN_ONE_PROCESS = (
    experiments.play_beside_another,
    experiments.play_alone,
    experiments.play_far_ahead,
    experiments.repeats_for_longer,
)
_FAILURES = (ChildFailed, Mismatch, JobError)


@dataclass
class Verdict:
    needs_isolation: bool = False
    repeats: bool = True
    can_be_isolated: bool = True
    read: set[str] = field(default_factory=set)  # the files that it opened
    written: set[str] = field(default_factory=set)


_verdicts: dict[tuple[Any, ...], Verdict] = {}  # on envs that passed, for a process that trains several times


class _ThisProcess:
    """It stands in for a `Child`, for an env that no other process can build."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], Any]] = []

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        self._calls.append(lambda: function({}, *args))

    def result(self) -> Any:
        try:
            return self._calls.pop(0)()
        except (Exception, SystemExit) as error:
            raise ChildFailed(str(error)) from error


class Examination:
    """Making one starts it, `finish` waits for it, and `close` ends its processes."""

    def __init__(self, source: EnvSource, findings: Findings, code: Dependencies, seconds: float) -> None:
        self._source, self._findings, self._code, self._exits = source, findings, code, ExitStack()
        self._setting = Setting(source, findings.place, len(findings.trace), seconds)
        self._key = (source.settings.model_dump_json(warnings=False), findings.place, *code.key(), *findings.trace)
        self._is_needed = bool(findings.trace) and not (source.builder.is_stock or source.own_process)
        self._is_needed &= self._key not in _verdicts
        self._was_isolated, self._is_portable = source.isolated, _is_portable(source)
        self._first: Child | None = None
        self._others: list[Child] = []
        # Copies with the same index must not be alive together.
        if self._is_needed and self._is_portable and not source.builder.takes_index:
            self._first = None if source.tensors else self._start_first()
            if code.uses_sets and findings.seconds < _LIGHT_SECONDS:
                self._others = [self._start_alone(seed) for seed in _OTHER_HASH_SEEDS]

    def finish(self) -> Verdict:
        """Raises `Mismatch` for an env that can't be trained on."""
        if not self._is_needed:
            return _verdicts.get(self._key, Verdict())
        with self._exits:
            verdict = self._examine()
        if verdict.repeats and not verdict.needs_isolation:
            _verdicts[self._key] = verdict
        return verdict

    def close(self) -> None:
        self._exits.close()

    def _examine(self) -> Verdict:
        if self._source.tensors:  # A new process would take seconds to import torch.
            verdict = self._examine_here()
            if verdict.repeats and self._is_portable:
                self._compare_processes(self._findings.trace, verdict)
            return verdict
        if not self._is_portable:
            return self._examine_here()
        first = self._first or self._start_first()
        try:
            first.result()
            alone: Course = first.result()
        except _FAILURES:
            return Verdict() if self._was_isolated else self._examine_here()
        verdict = Verdict(needs_isolation=alone.disturbs or self._was_isolated)
        verdict.read, verdict.written = first.result()
        repeats_for_longer = self._was_isolated or self._compare_copies(first, alone, verdict)
        first.close()
        if not (repeats_for_longer or verdict.needs_isolation):
            verdict.repeats = False
            return verdict
        if verdict.needs_isolation or not verdict.repeats:
            twin = self._result(self._start_alone(_FIRST_HASH_SEED))
            # What differs within a process, and is the same in each new one, comes from state that copies share.
            verdict.repeats = twin is None or twin[:2] == alone[:2]
            verdict.needs_isolation |= verdict.repeats
        if verdict.repeats:
            self._compare_processes(alone.trace, verdict)
        return verdict

    def _examine_here(self) -> Verdict:
        here, verdict = _ThisProcess(), Verdict(can_be_isolated=False)
        here.start(experiments.play_alone, self._setting)
        with suppress(ChildFailed):
            alone = here.result()
            verdict.repeats = alone.trace == self._findings.trace
            if verdict.repeats and not self._source.tensors:
                here.start(experiments.play_beside_another, self._setting)
                verdict.needs_isolation = here.result().trace != alone.trace
        return verdict

    def _compare_copies(self, first: Child, alone: Course, verdict: Verdict) -> bool:
        """It gives False if copies were seen to differ, but only after the first steps."""
        try:
            beside, again = first.result(), first.result()
        except _FAILURES:
            first.close()
            verdict.needs_isolation = True
            self._require_two_at_once()
            return True
        verdict.repeats = again[:2] == alone[:2]
        # An env that doesn't repeat may still show, in its episodes' lengths say, that its copies disturb each other.
        columns = zip(*(zip(*course.trace, strict=True) for course in (alone, again, beside)), strict=True)
        verdict.needs_isolation |= beside.disturbs or any(one == two != three for one, two, three in columns)
        repeats_for_longer = True
        if verdict.repeats and not verdict.needs_isolation:
            with suppress(*_FAILURES):
                verdict.needs_isolation = first.result() not in (None, alone.trace)
                repeats_for_longer = first.result()
        return repeats_for_longer

    def _require_two_at_once(self) -> None:
        if self._source.copies == 1:
            return
        children = self._new_child(_FIRST_HASH_SEED), self._new_child(_FIRST_HASH_SEED)
        try:
            for child, companion in zip(children, (False, True), strict=True):
                child.call(experiments.hold, self._setting, companion)
        except _FAILURES as error:
            raise Mismatch(
                f"two copies of it can't run at once, even in separate processes ({str(error).splitlines()[-1]:.200}). "
                "Have its factory take env_index, and choose each copy's port or file by that"
            ) from None
        finally:
            for child in children:
                with suppress(*_FAILURES):
                    child.call(experiments.release)
                child.close()

    def _compare_processes(self, trace: Trace, verdict: Verdict) -> None:
        if all(other == trace for other in self._other_traces(verdict)):
            return
        if not (verdict.needs_isolation or self._source.tensors):  # It may only have repeated by chance.
            child = self._new_child(_FIRST_HASH_SEED)
            with suppress(*_FAILURES):
                first, *others = (child.call(experiments.play_alone, self._setting) for _ in range(_FURTHER_PLAYS))
                verdict.repeats = all(course.trace == first.trace for course in others)
        if verdict.repeats:
            raise Mismatch(
                "it repeats within a process but differs between processes, so actors would each train on another "
                "task. The usual cause is the order of a set of strings, or hash() of one: use sorted(). Others are a "
                "process id, a variable of its module that this process has changed, and code edited since its import"
            )

    def _other_traces(self, verdict: Verdict) -> Iterator[Trace]:
        if not verdict.needs_isolation:
            yield self._findings.trace
        is_light = self._findings.seconds < _LIGHT_SECONDS
        count = (len(_OTHER_HASH_SEEDS) if is_light else 2) if self._code.uses_sets else int(verdict.needs_isolation)
        for child in self._others or map(self._start_alone, islice(_OTHER_HASH_SEEDS, count)):
            if course := self._result(child):
                yield course.trace

    def _start_first(self) -> Child:
        child = self._new_child(_FIRST_HASH_SEED)
        child.start(experiments.begin)
        child.start(experiments.play_alone, self._setting)
        child.start(experiments.opened_files)
        if not self._was_isolated:
            for experiment in _IN_ONE_PROCESS:
                child.start(experiment, self._setting)
        return child

    def _start_alone(self, hash_seed: int) -> Child:
        (child := self._new_child(hash_seed)).start(experiments.play_alone, self._setting)
        return child

    def _new_child(self, hash_seed: int) -> Child:
        self._exits.callback((child := Child(hash_seed, quiet=True)).close)
        return child

    @staticmethod
    def _result(child: Child) -> Course | None:
        try:
            course: Course = child.result()
        except _FAILURES:
            return None
        finally:
            child.close()
        return course


def _is_portable(source: EnvSource) -> bool:
    try:
        source.require_portable()
    except JobError:
        return False
    return True
