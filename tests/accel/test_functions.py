import numpy as np
import pytest

from trouper.accel.kernels import functions
from trouper.accel.kernels.code import Code

SMALL = np.geomspace(1e-30, 1, 3000)
SPREAD = np.concatenate([np.linspace(-1, 1, 20001), SMALL, -SMALL, [0]])
DOMAINS = {"exp": 87 * SPREAD, "expm1": 20 * SPREAD, "tanh": 30 * SPREAD, "log": np.exp(88 * SPREAD)}


def applied(name, numbers, cpu):
    code, numbers = Code(cpu), np.array(numbers, np.float32)
    (start,) = code.addresses(1)
    for at, count in code.pieces(len(numbers)):
        code.store(start + at, getattr(functions, name)(code, code.load(start + at, count)), count)
    code.compiled()(numbers.ctypes.data)
    return numbers


@pytest.mark.parametrize("name", DOMAINS)
def test_it_is_within_a_few_units_in_the_last_place(name, cpu):
    numbers = DOMAINS[name].astype(np.float32)
    np.testing.assert_allclose(applied(name, numbers, cpu), getattr(np, name)(numbers.astype(float)), rtol=5e-7)


def test_the_extremes_saturate_and_a_nan_stays(cpu):
    extremes = [-np.inf, -1e9, np.nan, 1e9, np.inf]
    np.testing.assert_array_equal(applied("exp", extremes, cpu), [0, 0, np.nan, np.inf, np.inf])
    np.testing.assert_array_equal(applied("tanh", extremes, cpu), [-1, -1, np.nan, 1, 1])
    np.testing.assert_array_equal(applied("log", [1, np.nan, 0, -1, np.inf], cpu), [0, np.nan, -np.inf, np.nan, np.inf])
