import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Script, everything, numbers, replay_shard

from trouper.replay.messages import Feedback

scripts = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**16),
        "depth": st.integers(1, 4),
        "ending": st.sampled_from([0, 0.1, 0.4, 1]),
        "fillers": st.booleans(),
        "padding": st.sampled_from(["repeat", "zero", "other"]),
        "glitches": st.sampled_from([0, 0.2]),
    }
)
lengths = st.lists(st.integers(1, 9), min_size=1, max_size=8)


def assert_true_to(expected, draw):
    found = draw.transitions
    for number, row in dict(zip(numbers(draw), range(len(draw.ids)), strict=True)).items():
        observation, reward, discount, following = expected[number]
        assert (found.observations["obs"][row] == observation).all()
        assert (found.rewards[row], found.discounts[row]) == (pytest.approx(reward), discount)
        assert not discount or (found.next_observations["obs"][row] == following).all()


@settings(max_examples=200)
@given(scripts, lengths, st.integers(0, 30), st.integers(1, 5), st.integers(0, 12))
def test_every_sample_is_a_true_n_step_transition_however_the_ring_wraps(keys, lengths, room, n_step, restart_at):
    depth = keys["depth"]
    slots, both = 2 * depth + 1 + room, [Script(envs=2, shard=shard, **keys) for shard in (0, 1)]
    shard = replay_shard(range(1, 4), slots, depth=depth, n_step=n_step)  # one env of the first, two of the second
    for i, length in enumerate(lengths):
        if i == restart_at:
            both[0].restart()
        stats, _ = shard.add(None, *(script.fragment(length) for script in (both if i % 2 else both[::-1])))
        draw = everything(shard)
        assert_true_to(both[0].expected(n_step) | both[1].expected(n_step), draw)
        held = set(numbers(draw))
        assert len(held) == stats.size <= 3 * slots
        assert not held & {step.number for step in both[0].steps[0]}
        for steps in (both[0].steps[1], *both[1].steps):  # What is lost is always the oldest.
            kept = [step.number in held for step in steps]
            assert kept == sorted(kept)
            assert sum(kept) >= min(len(steps), slots // (2 * depth))


@pytest.mark.parametrize(("padding", "first_rows"), [("repeat", 1), ("zero", 2), ("other", 4)])
def test_each_frame_is_kept_once_across_fragments(padding, first_rows):
    script, shard = Script(0, envs=1, depth=4, ending=0, padding=padding), replay_shard(range(1), 100, depth=4)
    for _ in range(10):
        shard.add(None, script.fragment(5))
    assert shard.state()["rows"]["obs"].shape == (first_rows + 50, 2, 1)


@given(scripts, lengths, st.integers(0, 6))
def test_feedback_sets_the_priorities_of_steps_that_are_still_held_and_of_no_others(keys, lengths, room):
    depth = keys["depth"]
    script = Script(envs=2, **keys)
    shard = replay_shard(range(2), 2 * depth + 3 + room, depth=depth, prioritized=True, alpha=1)
    shard.add(None, script.fragment(7))
    stale = everything(shard)
    for length in lengths[:2]:
        shard.add(None, script.fragment(length))
    before = set(numbers(everything(shard)))
    shard.add(Feedback([stale.ids], [2 + numbers(stale) % 2]))
    after = everything(shard)
    assert set(numbers(after)) == before
    assert after.priorities == pytest.approx(
        np.where(np.isin(numbers(after), numbers(stale)), 2 + numbers(after) % 2, 1)
    )


def test_a_new_step_gets_the_last_rounds_highest_priority():
    script, shard = Script(0, envs=1, ending=0), replay_shard(range(1), 50, prioritized=True, alpha=0.5)
    shard.add(None, script.fragment(2))
    draw = everything(shard)
    shard.add(Feedback([draw.ids], [np.where(numbers(draw) == 1, 9.0, 1.0)]), script.fragment(1))
    after = everything(shard)
    assert dict(zip(numbers(after), after.priorities, strict=True)) == pytest.approx({1: 3, 2: 1, 3: 3})


@given(scripts, lengths, st.integers(0, 30), st.sampled_from([1, 300, 10**6]), st.booleans())
def test_a_shard_rebuilt_from_its_segments_and_state_goes_on_as_the_first_does(keys, lengths, room, size, prioritized):
    def build():
        depth = keys["depth"]
        return replay_shard(range(2), 2 * depth + 1 + room, 0, depth, size, n_step=3, prioritized=prioritized)

    script, first, second, segments = Script(envs=2, **keys), build(), build(), []
    for length in lengths:
        draw = everything(first)
        feedback = Feedback([draw.ids], [numbers(draw) / 7]) if prioritized and len(draw.ids) else None
        stats, segment = first.add(feedback, script.fragment(length))
        segments += [segment] * bool(segment)
    for segment in segments[len(segments) - stats.segments :]:
        second.load_segment(segment)
    second.load(first.state())
    for _ in range(2):
        one, other = everything(first), everything(second)
        np.testing.assert_equal(vars(one.transitions), vars(other.transitions))
        np.testing.assert_equal((one.ids, one.priorities), (other.ids, other.priorities))
        fragment = script.fragment(3)
        np.testing.assert_equal(first.add(None, fragment)[1], second.add(None, fragment)[1])
