import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from trouper.networks.moments import Moments


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.sampled_from([0, 1e3, 1e8]), st.integers(0, 999))
def test_moments_are_those_of_all_valid_samples_however_they_are_split(sizes, offset, seed):
    generator, shape = np.random.default_rng(seed), [(), (3,), (1030,)][seed % 3]
    samples, valid = offset + generator.normal(size=(sum(sizes), *shape)), generator.random(sum(sizes)) < 0.6
    valid[-1] = True
    moments = Moments(*shape, deviation=255)
    for part, keep in zip(torch.tensor(samples).split(sizes), torch.tensor(valid).split(sizes), strict=True):
        moments.update(part, keep)
    assert moments.count == valid.sum()
    np.testing.assert_allclose(moments.mean, samples[valid].mean(0), atol=1e-6, rtol=0)
    np.testing.assert_allclose(moments.variance, samples[valid].var(0), atol=1e-6)
