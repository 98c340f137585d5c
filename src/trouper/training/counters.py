"""The runner's counts, and the metric rows made from them. A checkpoint holds all of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from trouper.experience import RECENT_EPISODES, SUCCESSES, Report, Totals, add_totals, means_of

BUSY_SHARES = {"actor_busy": "actors", "learner_busy": "learner", "replay_busy": "replay"}
RECENT_ROWS = 6
_DIAGNOSED = ("episode_return", "entropy", "kl", "explained_variance")
_ROWS_PER_DOUBLING = 100


@dataclass
class Counters:
    """The counts of a run so far. A checkpoint stores these fields, by name, under the key "tally"."""

    rounds: int = 0
    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    recent_returns: list[float] = field(default_factory=list)
    recent_lengths: list[int] = field(default_factory=list)
    seconds: float = 0.0
    warm_steps: int = 0  # like the next, without the rounds up to the first update after each start
    warm_seconds: float = 0.0
    replay_size: int | None = None
    best_return: float | None = None
    best_step: int | None = None
    best_protocol: str | None = None  # the evaluation settings under which that was the best
    eval_return: float | None = None  # the latest
    reports_success: bool = False  # whether any episode has ended with an `is_success`
    inexact: list[str] = field(default_factory=list)
    provenance: dict[str, Any] | None = None
    # For the diagnoses. The ranges are None before the first episode, and in a run that began without them.
    return_range: list[float] | None = None  # the lowest and the highest of any episode
    length_range: list[float] | None = None
    mean_return_range: list[float] | None = None
    first_episode_round: int = 0
    recent_rows: list[dict[str, float]] = field(default_factory=list)  # with only the metrics that are diagnosed
    highest: dict[str, float] = field(default_factory=dict)  # of each of those
    last_evaluation_was_low: bool | None = None
    diagnoses: dict[str, dict[str, Any]] = field(default_factory=dict)  # by kind
    # Since the last row:
    totals: Totals = field(default_factory=dict)
    most_lag: int = 0
    logged: dict[str, float] = field(default_factory=dict)  # by callbacks, each with its latest value

    def add(self, report: Report, seconds: float, warm: bool, hosts: Sequence[int]) -> Totals:
        """Counts a round that took `seconds`, and gives its rates."""
        self.rounds += 1
        self.env_steps += report.env_steps
        self.updates += report.updates
        self._add_episodes(report.episodes.returns.tolist(), report.episodes.lengths.tolist())
        self.episodes += report.episodes.count
        self.seconds += seconds
        self.warm_steps += report.env_steps * warm
        self.warm_seconds += seconds * warm
        self.most_lag = max(self.most_lag, report.most_lag)
        busy: dict[int, float] = {}
        for shard, spent in report.collect_seconds:
            busy[hosts[shard]] = busy.get(hosts[shard], 0) + spent
        rates = {
            "steps_per_second": [report.env_steps, seconds],
            "actor_busy": [max(busy.values()), seconds],
            "learner_busy": [report.learn_seconds, seconds],
        }
        add_totals(self.totals, report.totals)
        if replay := report.replay:
            self.replay_size = replay.size
            rates |= {
                "replay_busy": [replay.seconds, seconds],
                "replay_inserts_per_second": [report.env_steps, seconds],
                "replay_samples_per_second": [replay.samples, seconds],
            }
            waited = max(0.0, seconds - report.learn_seconds)
            add_totals(
                self.totals,
                {"samples_per_insert": [replay.samples, report.env_steps], "learner_wait_seconds": [waited, 1]},
            )
        add_totals(self.totals, rates)
        return rates

    def _add_episodes(self, returns: list[float], lengths: list[int]) -> None:
        self.recent_returns = (self.recent_returns + returns)[-RECENT_EPISODES:]
        self.recent_lengths = (self.recent_lengths + lengths)[-RECENT_EPISODES:]
        if returns and (self.return_range or not self.episodes):
            self.first_episode_round = self.first_episode_round or self.rounds
            self.return_range = _widened(self.return_range, returns)
            self.length_range = _widened(self.length_range, lengths)
            self.mean_return_range = _widened(self.mean_return_range, [fmean(self.recent_returns)])

    def for_a_branch(self) -> "Counters":
        """A branch may have other settings, so it has no best checkpoint yet, and is diagnosed anew."""
        return replace(
            self, best_return=None, best_step=None, diagnoses={}, recent_rows=[], last_evaluation_was_low=None
        )

    @property
    def mean_return(self) -> float | None:
        return fmean(self.recent_returns) if self.recent_returns else None

    @property
    def steps_per_second(self) -> float:
        """After warm-up, if the run got that far."""
        steps, seconds = (self.warm_steps, self.warm_seconds) if self.warm_steps else (self.env_steps, self.seconds)
        return steps / seconds if seconds else 0.0

    @property
    def row_is_due(self) -> bool:
        """Each of the first 200 rounds, then every second until 400, every fourth until 800, and so on.

        The rule ignores the job's `steps`, so an early stop still has a curve, and a longer resume the same rows.
        """
        stride = 1 << (max(1, self.rounds // _ROWS_PER_DOUBLING).bit_length() - 1)
        return self.rounds % stride == 0

    def take_row(self) -> dict[str, Any]:
        row = self.row(self.totals) | {"policy_lag_max": self.most_lag}
        self.reports_success |= SUCCESSES in self.totals
        self._remember(row)
        row |= {name: value for name, value in self.logged.items() if name not in row}
        self.totals, self.most_lag, self.logged = {}, 0, {}
        return row

    def _remember(self, row: dict[str, Any]) -> None:
        names = (name for name in row if name.endswith(_DIAGNOSED) and "info/" not in name)
        kept = {name: row[name] for name in names if row[name] is not None}
        self.highest |= {name: max(value, self.highest.get(name, value)) for name, value in kept.items()}
        self.recent_rows = [*self.recent_rows, kept][-RECENT_ROWS:]

    def row(self, totals: Totals) -> dict[str, Any]:
        """Gives the counts so far, with the means of these totals."""
        means = means_of(totals, self.reports_success or SUCCESSES in self.totals)
        for share in BUSY_SHARES.keys() & means:  # A fragment may have been collected before the last row.
            means[share] = min(1.0, means[share])
        means = {name: mean for name, mean in means.items() if math.isfinite(mean)}  # an env's info may overflow
        return {
            "env_steps": self.env_steps,
            "seconds": round(self.seconds, 3),
            "updates": self.updates,
            "episodes": self.episodes,
            "episode_return": self.mean_return,
            "episode_length": fmean(self.recent_lengths) if self.recent_lengths else None,
            **({} if self.replay_size is None else {"replay_size": self.replay_size}),
            **means,
        }


def _widened(bounds: list[float] | None, values: Sequence[float]) -> list[float]:
    both = [*(bounds or ()), *values]
    return [min(both), max(both)]
