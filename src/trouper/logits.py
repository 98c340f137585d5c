"""Limits on a policy's outputs, which the learner's distributions and the actors' NumPy code share."""

LOG_STD_RANGE = (-20.0, 2.0)  # of a squashed Gaussian
ILLEGAL_LOGIT = -1e30  # finite, so that a probability of 0 times its logarithm is 0
PADDING_LOGIT = 2 * ILLEGAL_LOGIT  # never chosen, even on a step where nothing is legal
