"""The job service's client."""
