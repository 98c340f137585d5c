"""The job service's named users, and the log of what they have changed."""
