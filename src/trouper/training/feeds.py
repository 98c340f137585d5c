"""The ways in which fragments feed the learner: directly, or through a replay."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.arrays import State, Tree
from trouper.errors import RunError
from trouper.experience import Elsewhere, Fragment, Play, ReplayReport, Report
from trouper.learner.worker import LearnerWorker, SingleAgentWorker
from trouper.replay.messages import Feedback, SampleBatch, ShardStats
from trouper.replay.rate_limiter import RateLimiter
from trouper.replay.shard import ReplayShard
from trouper.runtime.base import Future, Runtime, Worker, awaited
from trouper.storage.checkpoints import Checkpoint, Checkpoints
from trouper.storage.files import Damaged
from trouper.storage.segment_writer import SegmentWriter
from trouper.training.learners import Fragments, Learners
from trouper.training.plan import Plan
from trouper.weights import Weights

log = logging.getLogger(__name__)


class DirectFeed:
    """The learners take each round's own fragments."""

    def __init__(self, plan: Plan, runtime: Runtime, learners: Learners) -> None:
        self._plan, self._runtime, self._learners = plan, runtime, learners
        self.replays: list[Worker[ReplayShard]] = []

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        """Comes before the learner's own state is loaded. Gives the reasons why the resume is inexact."""
        return []

    def learn(
        self, number: int, fragments: Fragments, upcoming: Fragments = ()
    ) -> tuple[list[Future[Report]], Future[Weights]]:
        """Starts round `number`, and gives each learner's `Report` and the `Weights` to come.

        A GPU uploads the `upcoming` fragments of the next round meanwhile.
        """

        def coming(rank: int) -> list[Any]:
            parts = self._learners.parts(upcoming, rank) if self._plan.job.resources.device == "cuda" else ()
            return [[self._runtime.upcoming(part) for part in parts if not isinstance(part, Elsewhere)]]

        return self._learners.learn(coming, fragments)

    def finish(self, report: Report) -> Report:
        return report

    def state(self) -> tuple[State, list[list[str]] | None]:
        """Between rounds: its part of a checkpoint's state, and the checkpoint's segments."""
        return {}, None

    def close(self) -> None:
        """It holds nothing but references."""


class DeviceReplayFeed(DirectFeed):
    """The learner stores the fragments in a replay on its device. A checkpoint writes only its new rows."""

    def __init__(
        self, plan: Plan, algorithm: OffPolicyConfig, runtime: Runtime, learners: Learners, checkpoints: Checkpoints
    ) -> None:
        super().__init__(plan, runtime, learners)
        self._learner, self._checkpoints, self._warmup_steps = (
            learners.single_agent[0],
            checkpoints,
            algorithm.warmup_steps,
        )
        self._writer = SegmentWriter(checkpoints, [[]])

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        saved = checkpoint.state["learner"]["replay"]
        if not saved or (saved["rows"].get("sealed") and checkpoint.segments is None):
            return [_refilling(self._warmup_steps)]
        (names,) = checkpoint.segments or [[]]
        for name in names:
            self._runtime.get(self._learner.call(SingleAgentWorker.load_segment, _read(self._checkpoints, name)))
        self._writer = SegmentWriter(self._checkpoints, [names])
        return []

    def state(self) -> tuple[State, list[list[str]] | None]:
        if not (self._plan.job.replay and self._plan.job.replay.save):
            return {}, None
        segment, in_use = self._runtime.get(self._learner.call(SingleAgentWorker.seal_replay))
        if segment:
            self._writer.add(0, segment, in_use)
        return {}, self._writer.names([in_use])

    def close(self) -> None:
        self._writer.close()


class ReplayFeed:
    """While the learner is in round k, the replay shards prepare the next, so that it never waits for them.

    They apply the priorities from round k - 1, store the fragments of round k, and draw the samples of round k + 1.
    """

    def __init__(
        self, plan: Plan, algorithm: OffPolicyConfig, runtime: Runtime, learners: Learners, checkpoints: Checkpoints
    ) -> None:
        self._plan, self._runtime, self._checkpoints = plan, runtime, checkpoints
        self._shard_plans, self._batch_size = plan.replay_shards, algorithm.batch_size
        self._settings = self._shard_plans[0].settings
        self._learners, self._sizes = learners, plan.job.rollout.sizes
        self.replays = [
            runtime.start(f"replay shard {p.index}", partial(ReplayShard, p), cpus=0, memory=p.memory)
            for p in self._shard_plans
        ]
        self._rate_limiter = RateLimiter(algorithm.warmup_steps, algorithm.updates_per_step)
        self._writer = SegmentWriter(checkpoints, [[] for _ in self.replays])
        self._added: list[tuple[Future[ShardStats], Future[Any]]] = []  # each shard's newest stats, and any segment
        self._all_stats: list[ShardStats] = []
        self._feedback: Feedback | None = None  # which the shards haven't had yet
        self._coming_feedback: Future[Feedback | None] | None = None  # the same, unless it is from a checkpoint
        self._draws: list[Future[SampleBatch]] = []
        self._drawn = 0  # minibatches in those
        self._warned: set[str] = set()

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.segments is None:
            return [_refilling(self._rate_limiter.warmup_steps)]
        state, get = checkpoint.state["replay"], self._runtime.get
        for shard, names, own in zip(self.replays, checkpoint.segments, state["shards"], strict=True):
            for name in names:
                get(shard.call(ReplayShard.load_segment, _read(self._checkpoints, name)))
            get(shard.call(ReplayShard.load, own))
        self._writer = SegmentWriter(self._checkpoints, checkpoint.segments)
        self._rate_limiter = RateLimiter(**state["pace"])
        self._feedback = state["feedback"] and Feedback(**state["feedback"])
        self._draw(
            checkpoint.policy.weights.version, state["drawn"], [shard.call(ReplayShard.stats) for shard in self.replays]
        )
        return []

    def learn(
        self, number: int, fragments: Fragments, upcoming: Fragments = ()
    ) -> tuple[list[Future[Report]], Future[Weights]]:
        steps = sum(self._sizes[shard] for shard, _ in fragments) * self._plan.job.rollout.length
        if is_empty := not self._draws:  # Then nothing could be drawn ahead.
            self._draw(number, self._rate_limiter.owed(steps), self._add(fragments))
        results = self._learners.learn(lambda rank: ((), self._rate_limiter, *self._draws), fragments)
        all_stats = [stats for stats, _ in self._added] if is_empty else self._add(fragments)
        if self._settings.prioritized:
            self._coming_feedback = self._learners.first.call(LearnerWorker.feedback)
            self._feedback = awaited(self._coming_feedback)
        self._draw(number + 1, self._rate_limiter.to_prefetch(self._drawn, steps, self._plan.round_steps), all_stats)
        return results

    def finish(self, report: Report) -> Report:
        get = self._runtime.get
        self._rate_limiter = self._rate_limiter.after(report.env_steps, report.updates)
        self._all_stats = [get(stats) for stats, _ in self._added]
        for shard, (stats, (_, full)) in enumerate(zip(self._all_stats, self._added, strict=True)):
            if segment := get(full):
                self._writer.add(shard, segment, stats.segments)
        size, seconds = sum(c.size for c in self._all_stats), max(c.seconds for c in self._all_stats)
        self._warn_of_losses(report, size)
        return replace(report, replay=ReplayReport(size, report.updates * self._batch_size, seconds))

    def state(self) -> tuple[State, list[list[str]] | None]:
        if not self._settings.save:
            return {}, None
        get = self._runtime.get
        shards = [shard.call(ReplayShard.state) for shard in self.replays]
        feedback = get(self._coming_feedback) if self._coming_feedback else self._feedback
        state = {
            "shards": [get(shard) for shard in shards],
            "stacks": self._plan.stacks.model_dump(),
            "pace": asdict(self._rate_limiter),
            "feedback": feedback and vars(feedback),
            "drawn": self._drawn,
        }
        return {"replay": state}, self._writer.names([stats.segments for stats in self._all_stats])

    def close(self) -> None:
        self._writer.close()

    def _add(self, fragments: Fragments) -> list[Future[ShardStats]]:
        sent = cast(Sequence[tuple[int, Future[Fragment | Play]]], fragments)  # No shard lives in the learner.
        self._added = [
            shard.call_for_two(ReplayShard.add, self._feedback, *(awaited(f) for i, f in sent if p.envs_of(i)))
            for shard, p in zip(self.replays, self._shard_plans, strict=True)
        ]
        return [stats for stats, _ in self._added]

    def _warn_of_losses(self, report: Report, size: int) -> None:
        """Once each: what would otherwise make a run learn badly with no sign of why."""
        warnings, due = {}, min(self._rate_limiter.steps, self._settings.capacity * 2 / 3)
        if (dataset := self._plan.dataset) and not dataset.online:
            due = dataset.steps if report.env_steps else 0
        if size < due and not self._plan.policy_mapping:  # where some steps are no learning agent's
            warnings["rows"] = (
                f"the replay is dropping steps at {size:,}, for lack of room. Short episodes, broken frame "
                "stacks and uneven shards take rows too; raise the capacity, or set replay.share_frames: false"
            )
        warnings |= self._plan.job.algorithm.warnings({name: total[0] for name, total in report.totals.items()})
        for kind in sorted(warnings.keys() - self._warned):
            log.warning(warnings[kind])
            self._warned.add(kind)

    def _draw(self, number: int, minibatches: int, all_stats: Sequence[Future[ShardStats]]) -> None:
        self._drawn = minibatches
        self._draws = [
            shard.call(ReplayShard.draw, number, minibatches * self._batch_size, *map(awaited, all_stats))
            for shard in self.replays
        ]


def _read(checkpoints: Checkpoints, name: str) -> Tree:
    try:
        return checkpoints.segments.read(name)
    except Damaged as damage:
        raise RunError(f"the saved replay changed while it was being read: {damage}") from None


def _refilling(warmup_steps: int) -> str:
    return f"the checkpoint holds no replay, so it refills, and learning goes on after {warmup_steps:,} new steps"


def start_feed(plan: Plan, runtime: Runtime, learners: Learners, checkpoints: Checkpoints) -> DirectFeed | ReplayFeed:
    if isinstance(algorithm := plan.job.algorithm, OffPolicyConfig):
        kind = ReplayFeed if plan.replay_shards else DeviceReplayFeed
        return kind(plan, algorithm, runtime, learners, checkpoints)
    return DirectFeed(plan, runtime, learners)
