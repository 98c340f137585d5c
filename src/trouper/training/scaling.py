"""Keeping a run to its allowance of CPUs, and reporting how it could give way."""

import sys
import time
from contextlib import suppress
from dataclasses import replace

from trouper.errors import RetryableError
from trouper.rollout.opening import describe_draws
from trouper.runtime.base import Future, Runtime
from trouper.training.allowance import Allowance, Footprint
from trouper.training.hosts import Hosts
from trouper.training.placement import Placement, least_actors, with_fewer_actors
from trouper.training.plan import Plan

_SECONDS_BETWEEN_QUESTIONS, _SECONDS_TO_ANSWER = 2, 0.05


def why_resume_is_inexact(plan: Plan) -> str:
    """Gives a reason that is known before the run begins, or "" if there is none."""
    if plan.job.replay and not plan.job.replay.save:
        return "replay.save is false"
    if not plan.job.resources.move_shards:
        return "resources.move_shards is false"
    for tried in plan.sources.tried:
        source, generator = tried.source, tried.findings.global_generator
        if generator and source in plan.sources.by_shard and not (source.tensors or source.isolated):
            return describe_draws({generator})
    return next(iter(plan.inexact), "")


class Scaler:
    """Converts between CPUs, which a scheduler counts, and actors."""

    def __init__(self, plan: Plan, placement: Placement, runtime: Runtime, allowance: Allowance) -> None:
        self._plan, self._placement, self._runtime, self._allowance = plan, placement, runtime, allowance
        resources = plan.job.resources
        threads = 1 if resources.threads == "auto" else resources.threads
        self._other_cpus = resources.learners * threads + bool(plan.inference and placement.is_on_ray)
        self._least_actors, self._inexact = least_actors(plan, placement), why_resume_is_inexact(plan)
        self._questions: list[Future[str]] = []
        self._due, self._inexact_shards = 0.0, ""

    @property
    def allowed_actors(self) -> int:
        cpus = self._allowance.cpus
        return sys.maxsize if cpus is None else cpus - self._other_cpus

    def first_placement(self) -> Placement:
        placement = with_fewer_actors(self._plan, self._placement, self.allowed_actors)
        self._report(placement.actors, unmovable="", is_training=False)
        return placement

    def before_merging(self, hosts: Hosts) -> None:
        """The actors that are to end are idle from now on, however long their shards take to rebuild elsewhere.

        That frees their CPUs, except on a cluster, where they keep them reserved.
        """
        footprint, excess = self._allowance.footprint, hosts.actors - self.allowed_actors
        if footprint and excess > 0 and not self._placement.is_on_a_cluster:
            self._allowance.footprint = replace(footprint, cpus=max(footprint.least_cpus, footprint.cpus - excess))

    def between_rounds(self, hosts: Hosts, unmovable: str, unsaved: str) -> None:
        """`unmovable` is why shards could not be moved exactly, if that has been tried.

        `unsaved` is what a checkpoint lacks besides the shards' state. That spoils a resume, but not a move.
        """
        is_first, self._inexact = not self._due, self._inexact or unsaved
        if not self._questions and time.monotonic() >= self._due:
            self._questions, self._due = hosts.ask_why_inexact(), time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
        # Only the first answers are waited for, and briefly. The others are read after a later round.
        count = len(self._questions)
        if count and len(self._runtime.wait(self._questions, count, _SECONDS_TO_ANSWER if is_first else 0)) == count:
            self._inexact_shards, self._questions = self._first_reason(), []
        self._report(hosts.actors, unmovable or self._inexact_shards, is_training=True)

    def _first_reason(self) -> str:
        for answer in self._questions:
            with suppress(RetryableError):  # Its actor has ended since, or the next round will find it lost.
                if reason := self._runtime.get(answer):
                    return reason
        return ""

    def _report(self, actors: int, unmovable: str, is_training: bool) -> None:
        placement, counts = self._placement, [actors] * 3
        if placement.most_actors and not unmovable:
            counts = [actors, self._least_actors, placement.most_actors]
        now, least, most = (self._other_cpus + count * placement.is_on_ray for count in counts)
        inexact = unmovable or self._inexact
        self._allowance.footprint = Footprint(now, least, most, is_training, inexact)
