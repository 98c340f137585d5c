"""What actors send to the learner, and what the learner tells the runner."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from trouper.arrays import Array, Tree

RECENT_EPISODES = 100
"""How many episodes the logged return and `stop.mean_return` average over."""

Totals = dict[str, list[float]]
"""For each metric, its sum and its count."""

Owner = tuple[str, ...]
"""Whose steps some are: a player and one of its policies or teams. It is empty where the env has one agent."""


ENDINGS, SUCCESSES = "endings", "successes"
"""Totals of the episodes that have ended, and of their `info["is_success"]` where they gave one."""


MEMORY, RETURN_TO_GO, TIMESTEP = "memory", "return_to_go", "timestep"
"""A fragment's extras: the hidden state before each step, or where a dataset's step stands in its episode."""


def add_totals(totals: Totals, more: Totals) -> None:
    for name, (amount, count) in more.items():
        total = totals.setdefault(name, [0.0, 0])
        total[0] += amount
        total[1] += count


def means_of(totals: Totals, reports_success: bool) -> dict[str, float]:
    """With a `success_rate`, in which an episode that ended without an `is_success` is a failure."""
    means = {name: amount / count for name, (amount, count) in totals.items() if name not in (ENDINGS, SUCCESSES)}
    if reports_success and (endings := totals.get(ENDINGS, [0])[0]):
        means["success_rate"] = totals.get(SUCCESSES, [0])[0] / endings
    return dict(sorted(means.items()))


@dataclass(frozen=True)
class Episodes:
    """Finished episodes, with the env's own rewards."""

    ended_at: Array  # the step of the fragment
    returns: Array
    lengths: Array
    left_out: int = 0  # earlier ones, which are only counted

    @property
    def count(self) -> int:
        return self.left_out + len(self.returns)

    @staticmethod
    def latest(parts: Sequence["Episodes"]) -> "Episodes":
        """Joins shards' episodes by when they ended, so that the latest are not all from one shard."""
        parts = parts or [Episodes(*np.zeros((3, 0), np.int64))]
        ended_at = np.concatenate([part.ended_at for part in parts])
        order = np.argsort(ended_at, kind="stable")[-RECENT_EPISODES:]
        return Episodes(
            ended_at[order],
            np.concatenate([part.returns for part in parts])[order],
            np.concatenate([part.lengths for part in parts])[order],
            sum(part.count for part in parts) - len(order),
        )


@dataclass(frozen=True)
class Fragment:
    """T steps of one shard's B envs, time-major, in the env's own dtypes and units.

    From a tensor shard that lives in the learner's process, the arrays of its steps are tensors.
    """

    shard: int
    number: int  # among the shard's
    version: int  # of the weights that acted
    observations: Tree  # [T + 1, B, ...]; the last row opens the next fragment
    actions: Array  # [T, B, ...], as the policy drew them: before any shift, scaling or clipping
    log_probs: Array  # [T, B]; zeros for an algorithm that learns from replay
    rewards: Array  # [T, B], or [T, B, agents] for a team; after `normalize.reward_clip`
    terminated: Array  # [T, B]
    truncated: Array  # [T, B]
    valid: Array  # [T, B]; false where an env spent the step on resetting
    steps: int  # that are valid
    running_returns: Array  # [T, B], discounted since each episode began; [0, B] without `normalize.rewards`
    memory: Array  # [B, width]: the policy's, before the first step
    final_observations: Tree  # [N, ...], one for each ending, in the order of `np.nonzero`
    episodes: Episodes
    info: Totals
    seconds: float
    extras: Tree = field(default_factory=dict)  # [T, B, ...], for a replay of sequences

    @property
    def fragments(self) -> dict[Owner, "Fragment"]:
        """Itself, in the form that a `Play` gives its own."""
        return {(): self}


class Results(NamedTuple):
    """Of a league's games between two players, in order."""

    home: str
    away: str
    margins: Array  # the home side's mean return, minus the other's


@dataclass(frozen=True)
class Play:
    """T steps of one shard's envs, where they have several agents."""

    shard: int
    version: int
    steps: int  # of the envs, however many agents acted
    fragments: dict[Owner, Fragment]  # for those that have moves to learn from
    results: list[Results]
    episodes: Episodes
    info: Totals
    seconds: float


@dataclass(frozen=True)
class Kept:
    """Stands for a fragment that its shard has left in the learner's own process."""

    shard: int
    number: int


@dataclass(frozen=True)
class Elsewhere:
    """Stands for a fragment whose envs are all other learners'."""

    envs: int


Part = Fragment | Kept | Elsewhere
"""What a learner is given of each fragment of a round."""


class Upcoming(Protocol):
    """A fragment of the next round, which may not have been collected yet."""

    def poll(self) -> "Fragment | Kept | None":
        """Waits a moment at most."""


def share_out(envs: int, learners: int, unit: int) -> list[range]:
    """Each learner's envs of a round. They start at multiples of `unit`."""
    edges = [envs // unit * rank // learners * unit for rank in range(learners)]
    return [range(*pair) for pair in pairwise([*edges, envs])]


def overlapping(sizes: Sequence[int], envs: range) -> list[bool]:
    """Which of these fragments, side by side, hold any of these envs."""
    return [end > envs.start and end - size < envs.stop for size, end in zip(sizes, accumulate(sizes), strict=True)]


@dataclass(frozen=True)
class ReplayReport:
    size: int
    samples: int  # that the learner used
    seconds: float  # of the busiest shard


@dataclass(frozen=True)
class Report:
    """One round of learning. Its size doesn't depend on the size of the round."""

    env_steps: int
    updates: int
    episodes: Episodes
    totals: Totals
    most_lag: int
    collect_seconds: list[tuple[int, float]]  # (shard, seconds), for each fragment
    learn_seconds: float
    replay: ReplayReport | None = None
    ratings: dict[str, float] | None = None  # of a league, now and then

    @staticmethod
    def combined(reports: Sequence["Report"]) -> "Report":
        """Each learner reports on some of the fragments, and the first on the update too."""
        totals: Totals = {}
        for report in reports:
            add_totals(totals, report.totals)
        return replace(
            reports[0],
            episodes=Episodes.latest([report.episodes for report in reports]),
            totals=totals,
            most_lag=max(report.most_lag for report in reports),
            collect_seconds=[each for report in reports for each in report.collect_seconds],
        )
