import numpy as np
import pytest
from rig import MODES, Rig, replay_job, toy

from trouper.replay.shard import ReplayShard


def sample(job, rounds):
    rig = Rig(job)
    shards = [ReplayShard(plan) for plan in rig.plan.replay_shards]
    seen = [rig.collect() for _ in range(rounds)]
    for fragments in seen:
        all_stats = [
            shard.add(None, *(f for f in fragments if plan.envs_of(f.shard)))[0]
            for shard, plan in zip(shards, rig.plan.replay_shards, strict=True)
        ]
    return rig.plan, seen, [shard.draw(0, 2000, *all_stats).transitions for shard in shards]


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize(
    ("n_step", "ending", "expected"),
    [
        (1, "truncated", {(0, 1, 0.5, 1), (1, 1, 0.5, 2), (2, 1, 0.5, 3)}),
        (2, "truncated", {(0, 1.5, 0.25, 2), (1, 1.5, 0.25, 3), (2, 1, 0.5, 3)}),
        (5, "truncated", {(0, 1.75, 0.125, 3), (1, 1.5, 0.25, 3), (2, 1, 0.5, 3)}),
        (2, "both", {(0, 1.5, 0.25, 2), (1, 1.5, 0, None), (2, 1, 0, None)}),
    ],
)
def test_a_counter_cut_at_three_has_three_as_its_next_observation_after_wrapping(mode, n_step, ending, expected):
    keys = {"algorithm": {"gamma": 0.5}, "replay": {"capacity": 66, "shards": 3, "n_step": n_step}}
    job = replay_job("dqn", toy("Counter", mode, ending=ending, reuse=True), envs=3, length=5, **keys)
    for part in sample(job, rounds=12)[2]:  # 60 steps end on an episode's end, with or without filler
        columns = part.observations["obs"][:, 0], part.rewards, part.discounts, part.next_observations["obs"][:, 0]
        assert {(o, r, d, n if d else None) for o, r, d, n in zip(*columns, strict=True)} == expected


def test_columns_keep_the_envs_own_dtypes_and_a_final_mask_that_allows_nothing_allows_all():
    plan, _, (part,) = sample(replay_job("dqn", toy("Strict", mask="obs", observations="nested", empty_at=4)), 2)
    assert {name: values.dtype.name for name, values in part.observations.items()} == {
        leaf.name: leaf.dtype for leaf in plan.spaces.leaves
    }
    assert part.observations["obs.x.view"].dtype == part.actions.dtype == np.uint8
    assert set(part.next_observations["mask"].sum(1)) == {1, 2, 3}


@pytest.mark.parametrize(
    ("keys", "depth", "row_bytes"),
    [
        ({"form": "first"}, 4, 6 * 5 * 3),
        ({"form": "first", "padding": "zero"}, 4, 6 * 5 * 3),
        ({"form": "channels"}, 4, 6 * 5 * 3),
        ({"form": "flat"}, 4, 6 * 5 * 3),
        ({"form": "beside"}, 4, 6 * 5 * 3 + 8),
        ({"form": "newest_first"}, 1, 4 * 6 * 5 * 3),
        ({"form": "sliding"}, 1, 8 * 4),
        ({"form": "still"}, 1, 4 * 6 * 5 * 3),
    ],
)
def test_a_frame_stack_is_found_and_comes_back_as_the_env_gave_it(keys, depth, row_bytes):
    plan, seen, (part,) = sample(replay_job("dqn", toy("stacked", **keys), replay={"capacity": 99, "n_step": 1}), 9)
    assert (plan.stacks.depth, plan.replay_shards[0].layout.row_bytes) == (depth, row_bytes + 7)
    name, steps = plan.spaces.leaves[-1].name, set()
    for fragment in (fragment for fragments in seen for fragment in fragments):
        following = fragment.observations[name][1:].copy()
        following[fragment.truncated] = fragment.final_observations[name]
        steps |= {(fragment.observations[name][at].tobytes(), following[at].tobytes()) for at in np.ndindex(8, 2)}
    drawn = zip(part.observations[name], part.next_observations[name], strict=True)
    assert {(now.tobytes(), later.tobytes()) for now, later in drawn} <= steps


def test_sharing_frames_can_be_turned_off():
    assert Rig(replay_job("dqn", toy("stacked"), replay={"share_frames": False})).plan.stacks.depth == 1
