"""Numbers that the kernels share with the NumPy and torch code which stands in for them."""

# Formula 7.1.26 of Abramowitz and Stegun (1964): with t = 1 / (1 + scale * x), erf(x) = 1 - t polynomial(t) exp(-x^2).
ERF_SCALE = 0.3275911
ERF_COEFFICIENTS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
LEAKY_SLOPE = 0.01

# The moments of a dead ReLU's weights decay into subnormal numbers and stay there, and those are many times slower.
# The CPU's flag that flushes them belongs to each thread, so setting it could make the result depend on the host.
NEGLIGIBLE_MOMENT = 1e-28
