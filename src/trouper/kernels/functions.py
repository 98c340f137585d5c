"""Writing code for the exponential and its relatives, to within a few units in the last place. A NaN stays one."""

import math

from trouper.kernels.code import Code, Value

# Adding this rounds a float32 to a whole number, whose last bits are then the exponent field of 2 to that power.
_ROUNDER = 1.5 * 2**23 + 127
_SHORT_LOG_2 = round(math.log(2) * 2**12) / 2**12  # whose multiples are exact
_TERMS = 7  # of the exponential's series, which leave an error of 2e-8 within half of log 2
_SATURATED = 20.0  # where exp(-x) no longer shows beside 1
_LARGEST = 87.0  # where exp(-x) is about to be subnormal


def exp(code: Code, x: Value) -> Value:
    power, scaled_rest, series = _exponential(code, x.at_least(-_LARGEST).at_most(_LARGEST + 1))
    value = x.if_below(-_LARGEST, 0, code.multiply_add(scaled_rest, series, power))
    return code.constant(_LARGEST + 1).if_below(x, math.inf, value)


def expm1(code: Code, x: Value) -> Value:
    """It saturates in both directions."""
    power, scaled_rest, series = _exponential(code, x.at_least(-_SATURATED).at_most(_SATURATED))
    return code.multiply_add(scaled_rest, series, power - 1)


def tanh(code: Code, x: Value) -> Value:
    growth = expm1(code, x + x)
    return growth / (growth + 2)


def log(code: Code, x: Value) -> Value:
    """Of a positive, normal x. With x = 2^n m and s = (m - 1) / (m + 1), it is n log 2 + 2 artanh(s)."""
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
