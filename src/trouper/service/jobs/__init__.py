"""Submitted jobs: their store, their files, the scheduler, and the processes that run them."""
