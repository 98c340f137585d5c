"""Numbers that the kernels share with the NumPy code which stands in for them."""

# Formula 7.1.26 of Abramowitz and Stegun (1964): with t = 1 / (1 + scale * x), erf(x) = 1 - t polynomial(t) exp(-x^2).
ERF_SCALE = 0.3275911
ERF_COEFFICIENTS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
LEAKY_SLOPE = 0.01
