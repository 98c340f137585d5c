"""Building the kind of shard that a plan calls for."""

from collections.abc import Callable
from dataclasses import replace

from trouper.arrays import State
from trouper.rollout.dataset_shard import DatasetShard
from trouper.rollout.env_shard import EnvShard
from trouper.rollout.game_shard import GameShard
from trouper.rollout.setup import Setup, ShardPlan
from trouper.rollout.shard import Shard


def open_shard(setup: Setup, plan: ShardPlan, snapshot: State | None) -> Shard:
    """Builds a shard, or rebuilds it from a snapshot."""
    kind: Callable[[Setup, ShardPlan, State | None], Shard] = GameShard if plan.source.agents else EnvShard
    if plan.source.tensors and not plan.source.agents:
        from trouper.rollout.tensor_shard import TensorShard  # which imports torch

        kind = TensorShard
    if not plan.dataset:
        return kind(setup, plan, snapshot)
    rounds = snapshot["rounds"] if snapshot else 0  # in which its envs took no step
    calls = tuple((max(0, fragment - rounds), call) for fragment, call in plan.calls)
    live = kind(setup, replace(plan, calls=calls), snapshot and snapshot["live"]) if plan.dataset.online else None
    return DatasetShard(live, setup, plan, snapshot)
