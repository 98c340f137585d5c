"""Refusing a job that won't fit in memory."""

from collections.abc import Sequence

from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.errors import JobError
from trouper.machine import usable_memory
from trouper.replay.layout import Layout
from trouper.training.plan import Plan

_MEMORY_SHARE = 0.9  # of this machine's, for a replay. The rest is for the processes.


def require_memory(plan: Plan, nodes: Sequence[int] | None = None) -> None:
    """Refuses a replay that won't fit in these nodes' bytes, or else in this machine's, and too large a round."""
    _check_sizes(plan)
    sizes = sorted((shard.memory for shard in plan.replay_shards), reverse=True)
    if (replay := plan.job.replay) and replay.on_device and plan.job.resources.device == "cpu":
        sizes = [replay.capacity * Layout(plan.spaces, plan.stacks).device_row_bytes]
    room = list(nodes or [max(0, int(_MEMORY_SHARE * usable_memory()) - plan.bytes_in_flight)])
    free = list(room)
    for size in sizes:
        free[free.index(max(free))] -= size
    if plan.job.replay and min(free) < 0:
        where = "the cluster's nodes have" if nodes else "this machine has room for"
        advice = "lower it, or raise replay.shards to spread it" if len(room) > 1 else "lower it"
        raise JobError(
            f"replay.capacity of {plan.job.replay.capacity:,} needs {_gibibytes(sum(sizes))} of memory, at "
            f"{round(sum(sizes) / plan.job.replay.capacity):,} bytes a step, and {where} "
            f"{', '.join(map(_gibibytes, room[:8]))}; {advice}",
            ("replay", "capacity"),
        )


def _check_sizes(plan: Plan) -> None:
    job = plan.job
    # The learner holds a batch's features and activations in float32, besides what is in flight.
    samples, keys = plan.round_steps, "rollout.envs_per_shard, rollout.length"
    if isinstance(job.algorithm, OffPolicyConfig):
        samples, keys = job.algorithm.batch_size, f"{keys}, algorithm.batch_size, algorithm.updates_per_step"
    samples *= job.resources.device == "cpu"
    needed = (
        plan.bytes_in_flight
        + 5 * plan.weights_bytes
        + 4 * samples * (2 * plan.spaces.features + sum(job.network.critic_body.hidden))
    )
    if needed > usable_memory():
        raise JobError(
            f"a round of {plan.round_steps:,} steps needs about {_gibibytes(needed)}, and this machine has "
            f"{_gibibytes(usable_memory())}; lower {keys} or network.hidden",
            ("rollout",),
        )


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
