"""What actors send to the learner, and what the learner tells the runner."""

from dataclasses import dataclass

import numpy as np

from trouper.arrays import Array, Tree

RECENT_EPISODES = 100
"""How many episodes the logged return and `stop.mean_return` average over."""

Totals = dict[str, list[float]]
"""For each metric, its sum and its count."""


def add_totals(totals: Totals, more: Totals) -> None:
    for name, (amount, count) in more.items():
        total = totals.setdefault(name, [0.0, 0])
        total[0] += amount
        total[1] += count


@dataclass(frozen=True)
class Episodes:
    """Finished episodes, with the env's own rewards."""

    ended_at: Array  # the step of the fragment
    returns: Array
    lengths: Array

    @staticmethod
    def in_order(parts: list["Episodes"]) -> "Episodes":
        """Joins shards' episodes by when they ended, so that the latest are not all from one shard."""
        ended_at = np.concatenate([part.ended_at for part in parts])
        order = np.argsort(ended_at, kind="stable")
        return Episodes(
            ended_at[order],
            np.concatenate([part.returns for part in parts])[order],
            np.concatenate([part.lengths for part in parts])[order],
        )


@dataclass(frozen=True)
class Fragment:
    """T steps of one shard's B envs, time-major, in the env's own dtypes and units."""

    shard: int
    version: int  # of the weights that acted
    observations: Tree  # [T + 1, B, ...]; the last row opens the next fragment
    actions: Array  # [T, B, ...], as the policy drew them: before any shift, scaling or clipping
    log_probs: Array  # [T, B]; zeros for an algorithm that learns from replay
    rewards: Array  # [T, B], after `normalize.reward_clip`
    terminated: Array  # [T, B]
    truncated: Array  # [T, B]
    valid: Array  # [T, B]; false where an env spent the step on resetting
    memory: Array  # [B, width]: the policy's, before the first step
    final_observations: Tree  # [N, ...], one for each ending, in the order of `np.nonzero`
    episodes: Episodes
    info: Totals
    seconds: float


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
    episodes: int
    recent_returns: list[float]
    recent_lengths: list[int]
    totals: Totals
    most_lag: int
    collect_seconds: list[tuple[int, float]]  # (shard, seconds), for each fragment
    learn_seconds: float
    replay: ReplayReport | None = None
