"""Writing code for the exponential and its relatives, to within a few units in the last place. A NaN stays one."""

import math

from trouper.accel.constants import ERF_COEFFICIENTS, ERF_SCALE
from trouper.accel.kernels.code import Code
from trouper.accel.kernels.values import Value

# Adding this rounds a float32 to a whole number, whose last bits are then the exponent field of 2 to that power.
_ROUNDER = 1.5 * 2**23 + 127
_SHORT_LOG_2 = round(math.log(2) * 2**12) / 2**12  # whose multiples are exact
_TERMS = 7  # of the exponential's series, which leave an error of 2e-8 within half of log 2
_SATURATED = 20.0  # where exp(-x) no longer shows beside 1
_LARGEST = 87.0  # where exp(-x) is about to be subnormal
_FAR, _SHIFT = 80.0, 32.0


def exp(code: Code, x: Value) -> Value:
    power, scaled_rest, series = _exponential(code, x.at_least(-_LARGEST).at_most(_LARGEST + 1))
    value = x.if_below(-_LARGEST, 0, code.multiply_add(scaled_rest, series, power))
    return code.constant(_LARGEST + 1).if_below(x, math.inf, value)


def exp_in_full(code: Code, x: Value) -> Value:
    """Unlike `exp`, it reaches the largest float32 and the subnormal ones."""
    shift = x.if_below(-_FAR, _SHIFT, code.constant(_FAR).if_below(x, -_SHIFT, 0))
    return exp(code, x + shift) * shift.if_equal(0, 1, shift.if_below(0, math.exp(_SHIFT), math.exp(-_SHIFT)))


def expm1(code: Code, x: Value) -> Value:
    """It saturates in both directions."""
    power, scaled_rest, series = _exponential(code, x.at_least(-_SATURATED).at_most(_SATURATED))
    return code.multiply_add(scaled_rest, series, power - 1)


def tanh(code: Code, x: Value) -> Value:
    growth = expm1(code, x + x)
    return growth / (growth + 2)


def sigmoid(code: Code, x: Value) -> Value:
    return code.constant(1) / (exp(code, x * -1) + 1)


def softplus(code: Code, x: Value) -> Value:
    return x.at_least(0) + log1p(code, exp(code, code.absolute(x) * -1))


def normal_cdf(code: Code, x: Value) -> Value:
    """It is within 2e-7 of the exact value, by formula 7.1.26 of Abramowitz and Stegun."""
    t = code.constant(1) / code.multiply_add(code.absolute(x), ERF_SCALE / math.sqrt(2), 1)
    tail = t * _polynomial(code, t, list(ERF_COEFFICIENTS)) * exp(code, x * x * -0.5) * 0.5
    return x.if_below(0, tail, code.constant(1) - tail)


def log1p(code: Code, x: Value) -> Value:
    """The factor makes up for the rounding of 1 + x."""
    rounded = x + 1
    corrected = log(code, rounded) * x.if_below(1, x / (rounded - 1), 1)
    return rounded.if_equal(1, x, corrected)


def log(code: Code, x: Value) -> Value:
    """It takes any x. One that is very small or very large is scaled by a power of two first."""
    shift = x.if_below(1e-30, 64, code.constant(1e30).if_below(x, -64, 0))
    scaled = x * shift.if_equal(0, 1, shift.if_below(0, 2.0**-64, 2.0**64))
    usual = code.multiply_add(shift, -math.log(2), _log_of_normal(code, scaled))
    return x.if_below(0, math.nan, x.if_equal(0, -math.inf, x.if_equal(math.inf, x, usual)))


def _log_of_normal(code: Code, x: Value) -> Value:
    """With x = 2^n m and s = (m - 1) / (m + 1), it is n log 2 + 2 artanh(s)."""
    exponent = (x * math.sqrt(2)).exponents()
    rest = x * (code.constant(_ROUNDER) - exponent).shifted_left(23)
    ratio = (rest - 1) / (rest + 1)
    series = _polynomial(code, ratio * ratio, [2 / (2 * term + 1) for term in range(5)])
    return code.multiply_add(exponent, math.log(2), ratio * series)


def _exponential(code: Code, x: Value) -> tuple[Value, Value, Value]:
    """With x = n log 2 + r, gives 2^n, 2^n r and expm1(r) / r."""
    rounded = code.multiply_add(x, 1 / math.log(2), _ROUNDER)
    whole, power = rounded - _ROUNDER, rounded.shifted_left(23)
    rest = code.multiply_add(whole, _SHORT_LOG_2 - math.log(2), code.multiply_add(whole, -_SHORT_LOG_2, x))
    return power, power * rest, _polynomial(code, rest, [1 / math.factorial(term + 1) for term in range(_TERMS)])


def _polynomial(code: Code, x: Value, coefficients: list[float]) -> Value:
    total = code.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = code.multiply_add(total, x, coefficient)
    return total
