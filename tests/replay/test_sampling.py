import math
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import Script, everything, numbers, replay_shard

from trouper.batches.transitions import transitions
from trouper.devices.base import Device
from trouper.learner.replay_sources import gather
from trouper.learner.update_loop import some_minibatches
from trouper.networks import PolicyModel
from trouper.networks.model_config import ModelConfig
from trouper.networks.settings import HeadSettings, NetworkSettings, NormalizeSettings
from trouper.replay.messages import Feedback
from trouper.replay.priorities import Priorities
from trouper.replay.rate_limiter import RateLimiter

SIZES, SCALES = (5, 40, 200, 0), (30.0, 0.2, 1.0, 1.0)


def fits(counts, probabilities):
    """Pearson's test at the 0.1% level, with Wilson and Hilferty's approximation of the critical value."""
    expected, freedom = counts.sum() * probabilities, len(counts) - 1
    critical = freedom * (1 - 2 / (9 * freedom) + NormalDist().inv_cdf(0.999) * math.sqrt(2 / (9 * freedom))) ** 3
    return (np.square(counts - expected) / expected).sum() < critical


def unequal_shards(prioritized):
    """Shards of very different sizes and priorities, and each step's probability in one big buffer."""
    shards, priorities = [], {}
    for i, (size, scale) in enumerate(zip(SIZES, SCALES, strict=True)):
        settings = {"prioritized": prioritized, "alpha": 0.7, "shards": len(SIZES)}
        shards.append(shard := replay_shard(range(i, i + 1), 500, index=i, firsts=range(9), **settings))
        if size:
            script = Script(i, envs=1, shard=i)
            shard.add(None, script.fragment(size))
            errors = {step.number: scale * (1 + step.number % 5) if prioritized else 1 for step in script.steps[0]}
            priorities |= {number: error**0.7 for number, error in errors.items()}
        if size and prioritized:
            stats = shard.stats()
            draw = shard.draw(0, 40 * size, *[type(stats)(0, 0, 0, 0)] * i, stats)
            shard.add(Feedback([draw.ids] * 4, [np.array([errors[n] for n in numbers(draw)])] * 4))
    return shards, {number: priority / sum(priorities.values()) for number, priority in priorities.items()}


def draw_from(shards, count, number=1):
    return [shard.draw(number, count, *(other.stats() for other in shards)) for shard in shards]


@pytest.mark.parametrize("prioritized", [False, True])
def test_frequencies_over_unequal_shards_are_those_of_one_big_buffer(prioritized):
    shards, probabilities = unequal_shards(prioritized)

    def passes(drawn):
        return fits(np.bincount(drawn, minlength=10**5)[list(probabilities)], np.array(list(probabilities.values())))

    draws = draw_from(shards, 200_000)
    places = np.concatenate([draw.places for draw in draws])
    in_order = np.concatenate([numbers(draw) for draw in draws])[np.argsort(places)]
    assert (np.sort(places) == np.arange(200_000)).all()
    assert passes(in_order)
    assert passes(in_order[:50_000])  # so each minibatch is a fair mixture too
    assert not passes(np.concatenate([numbers(draw)[:3000] for draw in draws]))  # equal counts from each shard


def test_importance_weights_are_those_of_one_big_buffer():
    shards, probabilities = unequal_shards(prioritized=True)
    spaces = shards[0]._plan.layout.spaces
    model = PolicyModel(
        ModelConfig(spaces, NetworkSettings(), NormalizeSettings(), HeadSettings("deterministic", 1), None)
    )
    batches = transitions(gather(draw_from(shards, 20 * 32), range(19 * 32), Device()), model, 32, range(32), 0.6)
    assert len(batches.rewards) == 19 * 32
    for batch in (some_minibatches(batches, index, 1) for index in range(19)):
        weights = np.array([(sum(SIZES) * probabilities[int(n)]) ** -0.6 for n in batch.actions[:, 0]])
        assert batch.weights.numpy() == pytest.approx(weights / weights.max(), rel=1e-4)
        assert (batch.rewards == batch.actions[:, 0]).all()


def test_each_round_has_its_own_samples_and_an_empty_replay_has_none():
    shards, _ = unequal_shards(prioritized=False)
    assert numbers(draw_from(shards, 99, 1)[2])[:9].tolist() != numbers(draw_from(shards, 99, 2)[2])[:9].tolist()
    assert len(everything(empty := replay_shard(range(1), 9)).ids) == len(empty.draw(0, 5, empty.stats()).ids) == 0


def test_sums_do_not_drift_after_huge_priorities_and_a_row_of_priority_zero_is_never_drawn():
    priorities, generator = Priorities(1000), np.random.default_rng(0)
    for scale in (1e30, 1e-6):
        priorities.set(np.arange(1000), scale * generator.random(1000))
    priorities.set(np.arange(1, 999), 0.0)
    assert (priorities.count, priorities.mass) == (2, priorities.values.sum(dtype=float))
    assert set(priorities.draw(10_000, generator)) == {0, 999}


@given(
    st.integers(0, 300),
    st.sampled_from([0.003, 0.1, 0.29, 1, 7.5]),
    st.lists(st.integers(0, 100), min_size=1, max_size=30),
)
def test_prefetching_always_has_what_the_ratio_asks_for_and_no_more_than_a_full_round_does(warmup, rate, rounds):
    rate_limiter = RateLimiter(warmup, rate)
    drawn = rate_limiter.owed(100)
    for steps in rounds:
        updates, drawn = min(drawn, rate_limiter.owed(steps)), rate_limiter.to_prefetch(drawn, 100, 100)
        rate_limiter = rate_limiter.after(steps, updates)
        assert rate_limiter.updates == max(0, rate_limiter.steps - warmup) * round(rate * 1000) // 1000
        assert drawn <= math.ceil(100 * rate) + 1
