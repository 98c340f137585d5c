"""The learner, its sources of data, and the parameter server."""
